"""`/v1/completions`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ds_ops.server import limits
from ds_ops.server.engine.generation import Update
from ds_ops.server.errors import ApiError
from ds_ops.server.protocol import logprobs
from ds_ops.server.protocol.fields import TopCount
from ds_ops.server.protocol.model import Model
from ds_ops.server.protocol.reply import ChoicesBody, ChoicesReply, Json
from ds_ops.server.protocol.structure import answer_rule


class _Body(ChoicesBody):
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""
    add_special_tokens: Literal[True] = True


class Completion(ChoicesReply):
    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: Model, data: bytes) -> None:
        body = self._body = _Body.read(data)
        model.check_name(body.model)
        if body.best_of not in (None, body.n):
            raise ApiError("best_of is not supported, unless it equals n: leave it out", "best_of")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("max_tokens is 0, so there would be no text: raise it, or set echo", "max_tokens")
        if body.echo and None not in (body.logprobs, body.prompt_logprobs) and body.logprobs != body.prompt_logprobs:
            raise ApiError("with echo, prompt_logprobs must equal logprobs: leave it out", "prompt_logprobs")
        given = _prompts(body.prompt, body.n)
        prompts = [model.read_prompt(prompt, "prompt") for prompt in given]
        self._texts = [prompt if isinstance(prompt, str) and body.echo else None for prompt in given]
        body.prompt = None  # as a list, its ids take ten times the memory
        scored = body.logprobs if body.echo and body.logprobs is not None else body.prompt_logprobs
        sampling = body.sampling(max(body.max_tokens, 1), body.logprobs, scored)
        rule = answer_rule(body.response_format, body.structured_outputs)
        super().__init__(model, body, model.order(body, prompts, body.n, sampling, rule and f"start: {rule}"))
        self._logprobs: dict[int, logprobs.ForCompletion] = {}

    def events(self, update: Update) -> bytes:
        choice = self._choice(update)
        return (
            self.chunk(choice) if choice["text"] or update.end or choice["logprobs"] or "token_ids" in choice else b""
        )

    def whole(self, updates: list[Update]) -> Json:
        return self.with_choices([self._choice(update) for update in updates])

    def _choice(self, update: Update) -> Json:
        body = self._body
        if body.max_tokens == 0:  # the engine scores a prompt only on its way to a token
            update = update._replace(tokens=[], text="", scores=[], end="length")
        self.count(update)
        choice: Json = {"index": update.place, "text": "", "logprobs": None, "finish_reason": update.end}
        if update.beginning:
            self._begin(choice, update.beginning.scores)
        choice["text"] += update.text
        if body.logprobs is not None:
            new, echoed = self._logprobs[update.place].of(update.tokens, update.scores), choice["logprobs"]
            choice["logprobs"] = {key: echoed[key] + new[key] for key in new} if echoed else new
        if body.return_token_ids:
            choice["token_ids"] = update.tokens
        return choice

    def _begin(self, choice: Json, scores: list[Any]) -> None:
        """Adds what a choice says of its prompt."""
        body, place = self._body, choice["index"]
        prompt = self.order.prompts[place // body.n].tolist()
        if body.echo:
            decoder = self.model.tokenizer.backend_tokenizer
            choice["text"] = self._texts[place // body.n] or decoder.decode(prompt, body.skip_special_tokens)
        if body.logprobs is not None:
            own = self._logprobs[place] = logprobs.ForCompletion(self.model, self.order.settings["shown_tokens"])
            choice["logprobs"] = own.of_prompt(prompt, scores, choice["text"]) if body.echo else None
        if body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = logprobs.for_prompt(self.model, prompt, scores)
        if body.return_token_ids:
            choice["prompt_token_ids"] = prompt


def _prompts(prompt: Any, choices: int) -> list[Any]:
    is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_many else [prompt]
    if (size := len(prompts) * choices) > limits.SEQUENCES:
        cure = "lower n, or send fewer prompts"
        raise ApiError(f"the request has {size} sequences, and the limit is {limits.SEQUENCES}: {cure}", "prompt")
    for each in prompts:
        if not (isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) <= {int})):
            raise ApiError("prompt is not text or token ids: give one of those, or a list of them", "prompt")
    return prompts
