"""What a user asks and learns of speculation. It imports nothing slow, so a command can check its flags at once."""

from numbers import Integral
from typing import Any, NamedTuple

from ds_ops.runtime.defaults import USUAL_DRAFTS

MOST_DRAFTS = 63  # with the last token, the largest tree that attention takes
KEYWORDS = "drafter", "num_assistant_tokens", "prompt_lookup_num_tokens"


class Drafting(NamedTuple):
    most: int  # drafts of a sequence in a round
    is_paced: bool  # else each round has that many


class DraftCounts(NamedTuple):
    """Sums over all requests."""

    rounds: int = 0  # in which a request had a draft
    drafted: int = 0
    accepted: int = 0


def read_drafting_flags(given: Any) -> Drafting | None:
    """From a command's arguments, or a server's options. An error names the flags."""
    flags = tuple(f"--{name.replace('_', '-')}" for name in KEYWORDS)
    return read_drafting(given.drafter is not None, given.num_assistant_tokens, given.prompt_lookup_num_tokens, flags)


def read_drafting(has_drafter: bool, fixed: Any, lookup: Any, names: tuple[str, ...] = KEYWORDS) -> Drafting | None:
    """None for no speculation. `names` are what the user calls the three settings."""
    drafter_name, fixed_name, lookup_name = names
    for name, count in ((fixed_name, fixed), (lookup_name, lookup)):
        is_whole = isinstance(count, Integral) and not isinstance(count, bool)
        if count is not None and not (is_whole and 1 <= count <= MOST_DRAFTS):
            raise ValueError(f"{name} is {count!r}: give a whole number from 1 to {MOST_DRAFTS}, or leave it out")
    if has_drafter and lookup is not None:
        raise ValueError(f"{drafter_name} and {lookup_name} are two sources of drafts: give only one")
    if fixed is not None and not has_drafter and lookup is None:
        raise ValueError(f"{fixed_name} counts drafts: give {drafter_name} or {lookup_name} too, or leave it out")
    if fixed is not None:
        return Drafting(int(min(fixed, lookup or fixed)), False)
    return Drafting(int(lookup or USUAL_DRAFTS), True) if has_drafter or lookup else None
