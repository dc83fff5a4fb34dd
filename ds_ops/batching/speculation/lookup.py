"""Prompt lookup: drafts what followed a sequence's last tokens when they came before."""

from array import array

from ds_ops.runtime.defaults import LONGEST_MATCH


def continuation(tokens: "array[int]", count: int) -> list[int]:
    """What follows the longest match, and among those the latest. Empty if the last token is new.

    It goes back through the text once, each time to the next match that is longer than the best so far.
    """
    text, size, length = tokens.tobytes(), tokens.itemsize, len(tokens)
    matched, follower, stop = 0, length, len(text) - size
    while matched < min(LONGEST_MATCH, length - 1):
        pattern = text[-(matched + 1) * size :]
        if (place := text.rfind(pattern, 0, stop)) < 0:
            break
        stop = place + len(pattern) - 1
        if place % size:  # the bytes straddle tokens
            continue
        matched += 1
        follower = place // size + matched
        while matched < min(LONGEST_MATCH, follower) and tokens[follower - matched - 1] == tokens[-matched - 1]:
            matched += 1
    # Where the match's continuation reaches the present, it repeats.
    return [tokens[follower + step % (length - follower)] for step in range(count)] if matched else []
