"""Keeps images and audio out of the `Batcher` of a vision-language model, whose towers it does not run."""

from collections.abc import Mapping
from typing import Any

from ds_ops.batching.intake import Intake
from ds_ops.batching.job import Job
from ds_ops.batching.settings import Settings

_CURE = "and a Batcher takes only text: leave it out, or use the engine's generate"
_KINDS = ("image", "video", "audio")


class TextIntake(Intake):
    def job(self, prompt: Any, settings: Settings) -> Job:
        if _holds_media(prompt):
            raise ValueError(f"the prompt holds an image, a video or audio, {_CURE}")
        job = super().job(prompt, settings)
        for kind in _KINDS:
            if (token := getattr(self._model.config, f"{kind}_token_id", None)) is not None and token in job.tokens:
                raise ValueError(f"the prompt holds the {kind} token {token}, {_CURE}")
        return job


def _holds_media(prompt: Any) -> bool:
    """Whether it is a processor's output with them, or a chat with a part such as `image` or `image_url`."""
    if isinstance(prompt, Mapping):
        return any(str(name).startswith(("pixel_values", "input_features")) for name in prompt)
    messages = prompt if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping) else ()
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    parts = (each for content in contents if isinstance(content, list | tuple) for each in content)
    types = (str(each.get("type")).removeprefix("input_") for each in parts if isinstance(each, Mapping))
    return any(each.startswith(_KINDS) for each in types)
