"""How much one request may ask for, so that it cannot stall the others. docs/server.md states these."""

HEADER_BYTES = 2**16  # with the URL
BODY_BYTES = 2**23
CHOICES = 128  # `n`
SEQUENCES = 1024  # prompts times `n`
PROMPT_TOKENS = 2**24  # of all sequences
TOP_LOGPROBS = 20
PROMPT_SCORES = 2**20  # the log-probabilities that all prompts get
OUTPUT_SCORES = 2**23  # those that a reply may gather, unless it streams
STOPS, STOP_CHARACTERS = 64, 256  # the engine's loop seeks each of them at every token
LISTED_TOKENS = 4096  # in `logit_bias` and in `stop_token_ids`
MESSAGES = 10_000
TOOLS = 128
SCHEMA_CHARACTERS, SCHEMA_DEPTH = 100_000, 40
GRAMMAR_CHARACTERS = 500_000  # of all schemas that the output is held to
