"""What the scheduler knows of a request."""

from array import array
from hashlib import sha256

from ds_ops.cache.pages import NO_PAGE


class Sequence:
    """A prompt and its output. The counts include the passes that are launched, whose tokens the host may lack."""

    def __init__(self, prompt: "array[int]", most_tokens: int, scores_prompt: bool = False, salt: bytes = b"") -> None:
        self.tokens = prompt  # grows as the host reads the output
        self.prompt_length = self.length = len(prompt)
        self.limit = len(prompt) + most_tokens  # of `length`
        self.least_output = 0  # the tokens that it is sure to make, unless it is cancelled
        self.row = 0  # of its newest token, among those that the last pass draws
        self.scored = 0 if scores_prompt else len(prompt) - 1  # the prompt's tokens whose logits are no longer needed
        self.cached_tokens: int | None = None  # those that it found in the prefix cache when it first ran
        self.is_long = False  # it has the rope of a long sequence

        self.stored = 0  # the tokens whose K and V are in its pages
        self.shared = 0  # those of them that it found in the prefix cache
        self.drafter_stored = 0  # those for which a drafter is known to have its own
        self.tables: list[array[int]] = []
        self.salt = salt and sha256(salt).digest()  # of one length, so that it cannot pass for a page's digest
        self.digests: list[bytes] = []  # by which its full pages are cached
        self.published = 0  # the pages that the prefix cache has been offered
        self.is_proven = False  # it has drawn a sound token since its pages were filled

        # Of a model with recurrent states.
        self.source_slot = self.target_slot = NO_PAGE  # the one that its next pass reads, and the one that it writes
        self.source_length = 0  # the tokens that it had stored when those two last parted
        self.stops: list[int] = []  # the rising lengths at which a pass must end, so that a state is kept
        self.output_state: bytes | None = None  # the digest of the last one that was kept in its output

    @property
    def is_streamed(self) -> bool:
        """Whether someone waits for each of its tokens."""
        return True

    @property
    def first_logits_needed(self) -> int:
        """The first token that must pass the model, whatever is cached."""
        return self.scored if self.scored < self.prompt_length - 1 else self.length - 1
