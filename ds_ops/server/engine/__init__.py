"""The engine's process, and the link to it. No work of HTTP's takes the interpreter lock from the GPU's loop."""
