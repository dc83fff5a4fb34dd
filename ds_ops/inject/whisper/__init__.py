"""What Whisper needs beside the attention tier."""
