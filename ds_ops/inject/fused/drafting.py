"""Reads what a call of `generate` asks of speculation, and its `assistant_model` into a decoder."""

from numbers import Integral
from typing import Any

from ds_ops.inject.drafters import DrafterReader
from ds_ops.inject.generate_arguments import stated, without
from ds_ops.loading.reader import Unserved
from ds_ops.models.decoder import Decoder
from ds_ops.options import MAX_TREE_TOKENS
from ds_ops.runtime.defaults import LONGEST_MATCH, USUAL_DRAFTS
from ds_ops.runtime.speculation.round import Drafting
from ds_ops.runtime.speculation.tree import LEAVES_PER_DRAFT, Outline

TREE_ARGUMENTS = ("cape", "num_tree_tokens")  # ours, which transformers does not know
_UNSERVED = ("assistant_tokenizer", "assistant_early_exit", "assistant_ensemble_weight", "use_mtp", "speculation_type")


def asks_for_drafts(model: Any, arguments: dict[str, Any]) -> bool:
    cape, has_drafter = arguments.get("cape"), arguments.get("assistant_model") is not None
    if cape is not None and (not isinstance(cape, int) or cape < 0):
        raise ValueError(f"cape is {cape!r}: pass True, False, or the most leaves that a round may have")
    if cape and not has_drafter:
        raise ValueError("cape adds a drafter's runner-up tokens: it needs an assistant_model, and no prompt lookup")
    if (size := arguments.get("num_tree_tokens")) is not None:
        if not isinstance(size, Integral) or not 2 <= int(size) <= MAX_TREE_TOKENS:
            raise ValueError(f"num_tree_tokens is {size!r}: pass a whole number from 2 to {MAX_TREE_TOKENS}")
        if cape or not has_drafter:
            raise ValueError("num_tree_tokens lets a drafter branch: it needs an assistant_model, and no cape")
    return has_drafter or stated("prompt_lookup_num_tokens", arguments, model) is not None


def without_drafts(arguments: dict[str, Any], model: Any) -> dict[str, Any]:
    """The call as transformers should prepare it for our loop."""
    plain = {name: value for name, value in arguments.items() if name not in ("assistant_model", *TREE_ARGUMENTS)}
    return without("prompt_lookup_num_tokens", plain, model)


class DraftingReader:
    """Remembers the last drafter. A copy or a pickle of the model starts with none."""

    def __init__(self) -> None:
        self._drafters = DrafterReader()

    def __reduce__(self) -> Any:
        return DraftingReader, ()

    def __setstate__(self, _: Any) -> None:
        """An earlier release's pickle has a state, with nothing in it to keep."""
        self._drafters = DrafterReader()

    def read(self, model: Any, target: Decoder, arguments: dict[str, Any]) -> Drafting:
        """Raises `Unserved` for what is left to transformers' loop, and ValueError for what is wrong."""
        assistant = arguments.get("assistant_model")
        for name in _UNSERVED:
            if stated(name, arguments, assistant, model):
                raise Unserved(f"{name} is set")
        if assistant is None:
            match = _count("max_matching_ngram_size", arguments, model) or LONGEST_MATCH
            drafts = _count("prompt_lookup_num_tokens", arguments, model) or USUAL_DRAFTS
            fixed = _count("num_assistant_tokens", arguments, model)
            return Drafting(match, _outline(min(drafts, fixed or drafts), {}), is_paced=fixed is None)
        if stated("prompt_lookup_num_tokens", arguments, model) is not None:
            raise Unserved("both assistant_model and prompt_lookup_num_tokens are set")
        if stated("assistant_confidence_threshold", arguments, assistant, model):
            raise Unserved("assistant_confidence_threshold is set")
        if stated("num_assistant_tokens_schedule", arguments, assistant, model) not in (None, "constant"):
            raise Unserved("num_assistant_tokens_schedule is not 'constant'")
        fixed = _count("num_assistant_tokens", arguments, assistant, model)
        outline = _outline(
            fixed or min(USUAL_DRAFTS, (arguments.get("num_tree_tokens") or MAX_TREE_TOKENS) - 1), arguments
        )
        if outline.others and (target.keeps.states or target.keeps.rotary_size):
            kept = "a recurrent state follows" if target.keeps.states else "latent attention checks"
            raise Unserved(f"in {target.name} {kept} one chain of drafts, and no tree")
        return Drafting(self._drafters.read(assistant, model, target), outline, is_paced=fixed is None)


def _outline(drafts: int, arguments: dict[str, Any]) -> Outline:
    if (size := arguments.get("num_tree_tokens")) is not None:
        if size <= drafts:
            raise ValueError(
                f"num_tree_tokens is {size}, and the last token and {drafts} drafts need {drafts + 1}: "
                "raise it, or lower num_assistant_tokens"
            )
        return Outline(drafts, int(size) - 1 - drafts, has_branches=True).with_drafts(drafts)
    if drafts >= MAX_TREE_TOKENS:
        raise Unserved(f"more than {MAX_TREE_TOKENS - 1} tokens are drafted at a time")
    cape, most = arguments.get("cape"), min(LEAVES_PER_DRAFT * drafts, MAX_TREE_TOKENS - 1 - drafts)
    return Outline(drafts, most if cape is True else min(cape or 0, most))


def _count(name: str, arguments: dict[str, Any], *models: Any) -> int | None:
    value = stated(name, arguments, *models)
    if value is not None and (not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1):
        raise ValueError(f"{name} is {value!r}: pass a whole number from 1")
    return None if value is None else int(value)
