"""Between text and tokens: prompts, streamed output with its stop strings, and grammars."""
