"""One drafter in training: its weights, its optimizers, how far it has come, and its folder."""

from typing import Any

import torch

from ds_ops.models.glide import GlideLlamaForCausalLM
from ds_ops.options import Rotation
from ds_ops.runtime.defaults import DRAFTS
from ds_ops.training import blocks, loss
from ds_ops.training.acceptance import Acceptance
from ds_ops.training.corpus import Examples
from ds_ops.training.folder import RunFolder
from ds_ops.training.hyperparameters import Settings
from ds_ops.training.optimizers import new_optimizers
from ds_ops.training.target import Target

_WARM_UP_STEPS = 20
_DECAY_SHARE = 0.6  # of the run, in which the learning rate falls to nothing


class Learner:
    def __init__(
        self,
        drafter: GlideLlamaForCausalLM,
        paces: dict[str, float],
        target: Target,
        folder: RunFolder,
        state: dict[str, Any] | None,
        settings: Settings,
    ) -> None:
        """Goes on from the folder's `state`, or with None saves the first one."""
        self.drafter, self.folder, self._settings = drafter, folder, settings
        self._optimizers = new_optimizers(drafter, paces, uses_muon=state is None or "muon" in state)
        self._rate = settings.learning_rate or 0.05 / drafter.config.hidden_size**0.5
        self.step, self.seconds = 0, 0.0
        if state is None:
            self.save()
        else:
            shapes = [{name: x.shape for name, x in each.items()} for each in (state["weights"], drafter.state_dict())]
            if shapes[0] != shapes[1]:
                raise ValueError(f"--target has other sizes than when {folder.path} was started: give another --out")
            drafter.load_state_dict(state["weights"])
            for key, optimizer in self._optimizers.items():
                optimizer.load_state_dict(state[key])
            self.step, self.seconds = state["step"], state["seconds"]
        self._teacher = target.head_for(drafter.draft_vocabulary)

    @property
    def progress(self) -> float:
        return self._settings.progress(self.step, self.seconds)

    def backward(self, examples: Examples, rotation: Rotation | None) -> None:
        """Finds the gradients. Neither this nor `update` waits for the GPU."""
        (ids, counted), reading, offset = *examples, self.step % DRAFTS
        states = blocks.drafter_states(self.drafter, ids, reading, rotation, offset)
        importance = blocks.importance(self.drafter, counted, offset)
        loss.backward(self._teacher, reading.hidden, importance, states, self.drafter.lm_head.weight)

    def update(self, seconds: float) -> None:
        """Applies the gradients. The run has then taken `seconds`."""
        warm_up = min(_WARM_UP_STEPS, (self._settings.steps or 10 * _WARM_UP_STEPS) / 10)
        rate = self._rate * max(min((self.step + 1) / warm_up, 1, (1 - self.progress) / _DECAY_SHARE), 0)
        torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), 1.0)
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = rate * group["pace"]
            optimizer.step()
            optimizer.zero_grad()
        self.step, self.seconds = self.step + 1, seconds

    def check_finite(self) -> None:
        if not torch.stack([weight.isfinite().all() for weight in self.drafter.parameters()]).all():
            raise ValueError(
                f"the weights are no longer finite at step {self.step}, and were not saved: "
                f"start again in a new --out, with a --learning-rate below {self._rate:.2g}"
            )

    def save(self) -> None:
        self.check_finite()
        state = {key: optimizer.state_dict() for key, optimizer in self._optimizers.items()}
        state["weights"] = self.drafter.state_dict()
        self.folder.save(self.drafter, state | {"step": self.step, "seconds": self.seconds})

    def finish(self, acceptance: Acceptance) -> None:
        self.check_finite()
        self.folder.finish(self.drafter, self.step, self.seconds, acceptance)
