"""Runs the requests of a `generate_batch` call on a Batcher, and gives each one's `GenerationOutput`."""

from concurrent.futures import as_completed
from contextlib import suppress
from time import perf_counter
from typing import Any

from tqdm import tqdm
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ds_ops.batching.request import Output
from ds_ops.batching.sampling import Sampling
from ds_ops.inject.batching.batcher import Batcher


class TimedRequest:
    """A request with the times that transformers reports. One that the Batcher refuses has failed."""

    def __init__(self, batcher: Batcher, prompt: Any, sampling: Sampling, times_each_token: bool) -> None:
        self._prompt, self._times_each_token = prompt, times_each_token
        self._created = perf_counter()
        self._token_times: list[float] = []
        self._ended = self._created
        try:
            self._output = batcher.submit(prompt, sampling)._output
        except (ValueError, RuntimeError) as error:
            self._output = Output(len(prompt), False, None, None)
            self._output.fail(RuntimeError(str(error)))
        self.future = self._output.future
        self.future.add_done_callback(self._note_end)
        self._note_tokens()

    def generation_output(self, request_id: str) -> GenerationOutput:
        """Once the Batcher is closed, since its thread notes the last times after the request has ended."""
        if (error := self.future.exception()) is None:
            tokens, logprobs = self.future.result().tokens, self.future.result().logprobs or []
        else:
            pieces = []
            with suppress(RuntimeError):  # it has failed before its first token
                pieces = self._output.pieces_from(0, self._note_tokens) or []
            error.__traceback__ = None  # a cycle, whose frames would keep the model alive
            tokens = [piece.token for piece in pieces]
            logprobs = [piece.logprob for piece in pieces if piece.logprob is not None]
        return GenerationOutput(
            request_id=request_id,
            prompt_ids=list(self._prompt),
            generated_tokens=tokens,
            logprobs=logprobs,
            error=None if error is None else str(error),
            status=RequestStatus.FINISHED if error is None else RequestStatus.FAILED,
            created_time=self._created,
            lifespan=(min([*self._token_times[:1], self._ended]), max([*self._token_times[-1:], self._ended])),
            timestamps=self._token_times if self._times_each_token else None,
        )

    def _note_tokens(self) -> None:
        """The Batcher's thread calls it back with the next token, so that no thread need wait for each request."""
        times = self._token_times
        with suppress(RuntimeError):  # the request has failed
            while self._times_each_token or not times:
                if not (pieces := self._output.pieces_from(len(times), self._note_tokens)):
                    return
                times += [perf_counter()] * len(pieces)

    def _note_end(self, _: object) -> None:
        self._ended = perf_counter()


def wait_for(requests: list[TimedRequest], shows_progress: bool) -> None:
    ended, count = as_completed(request.future for request in requests), len(requests)
    for _ in tqdm(ended, f"Solving {count} requests", count, unit="request", disable=not shows_progress):
        pass
