"""What a mixture of experts computes, in the form that the kernels and the fallback both take."""

from typing import NamedTuple

from torch import Tensor

from ds_ops.options import Activation, QuantizedWeight


class Routing(NamedTuple):
    """How a token's logits give its picks and their shares, in float32. Among equals the lower number is picked."""

    top_k: int
    is_sigmoid: bool = False  # else the scores are the logits' softmax
    renormalizes: bool = True  # the picks' scores are divided by their sum
    scale: float = 1.0  # of the shares, after that
    choice_bias: Tensor | None = None  # float32 [E], with a sigmoid only: it counts for the picking alone
    groups: int = 1  # with a sigmoid they rank by the sum of their two best, and else by their best
    kept_groups: int = 1
    logit_scale: float = 1.0  # above 0, and applied first
    expert_scales: Tensor | None = None  # [E], in the tokens' dtype: of each expert's share, applied last


class GatedPart(NamedTuple):
    """What a shared expert adds to the picks' sum: its result times the sigmoid of its gate."""

    result: Tensor  # dense [B, S, width]
    gate: Tensor  # [B, S, 1]


class ClampedGate(NamedTuple):
    """gpt-oss's: g x sigmoid(alpha x g) x (u + 1), where the gate g is at most `limit`, and u within it either way."""

    limit: float
    alpha: float


class ExpertMatrices(NamedTuple):
    """One linear layer of each of E experts, read where it lies."""

    # [E, outputs, inputs], which may be the `mT` of a dense tensor. Quantised, the experts' rows follow each other.
    weight: Tensor | QuantizedWeight
    bias: Tensor | None = None  # [E, outputs]


class Experts(NamedTuple):
    """Gated MLPs of one shape."""

    number: int
    input: ExpertMatrices  # the gate's rows, and then those that it scales
    output: ExpertMatrices
    activation: Activation | ClampedGate
    is_interleaved: bool = False  # those two kinds of rows take turns instead
