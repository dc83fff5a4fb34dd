"""One drafter in training: its weights, its optimizer, how far it has come, and its folder."""

import torch

from ds_ops.models.glide import GlideLlamaForCausalLM
from ds_ops.training.acceptance import Acceptance
from ds_ops.training.folder import RunFolder
from ds_ops.training.hyperparameters import Settings

_WARM_UP_STEPS = 20
_DECAY_SHARE = 0.6  # of the run, in which the learning rate falls to nothing


class Learner:
    def __init__(
        self, drafter: GlideLlamaForCausalLM, optimizer: torch.optim.Optimizer, folder: RunFolder, settings: Settings
    ) -> None:
        self.drafter, self.folder = drafter, folder
        self._optimizer, self._settings = optimizer, settings
        self._rate = settings.learning_rate or 0.05 / drafter.config.hidden_size**0.5
        self.step, self.seconds = 0, 0.0
        if (state := folder.state()) is None:
            self.save()
        else:
            shapes = [{name: x.shape for name, x in each.items()} for each in (state["weights"], drafter.state_dict())]
            if shapes[0] != shapes[1]:
                raise ValueError(f"--target has other sizes than when {folder.path} was started: give another --out")
            drafter.load_state_dict(state["weights"])
            optimizer.load_state_dict(state["optimizer"])
            self.step, self.seconds = state["step"], state["seconds"]

    @property
    def progress(self) -> float:
        return self._settings.progress(self.step, self.seconds)

    def update(self, seconds: float) -> None:
        """Applies the gradients. The run has then taken `seconds`."""
        warm_up = min(_WARM_UP_STEPS, (self._settings.steps or 10 * _WARM_UP_STEPS) / 10)
        rate = self._rate * max(min((self.step + 1) / warm_up, 1, (1 - self.progress) / _DECAY_SHARE), 0)
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["pace"]
        torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.step, self.seconds = self.step + 1, seconds

    def check_finite(self) -> None:
        if not torch.stack([weight.isfinite().all() for weight in self.drafter.parameters()]).all():
            raise ValueError(
                f"the weights are no longer finite at step {self.step}, and were not saved: "
                f"start again in a new --out, with a --learning-rate below {self._rate:.2g}"
            )

    def save(self) -> None:
        self.check_finite()
        state = {"weights": self.drafter.state_dict(), "optimizer": self._optimizer.state_dict()}
        self.folder.save(self.drafter, state | {"step": self.step, "seconds": self.seconds})

    def finish(self, acceptance: Acceptance) -> None:
        self.check_finite()
        self.folder.finish(self.drafter, self.step, self.seconds, acceptance)
