"""OpenAI's protocol on a Batcher. HTTP and tokenizing have one process, and the engine has another."""
