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
    # With a sigmoid only. The bias counts for the picking alone, and groups rank by the sum of their two best.
    choice_bias: Tensor | None = None  # float32 [E]
    groups: int = 1
    kept_groups: int = 1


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
