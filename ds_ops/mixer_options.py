"""What a gated delta net and latent attention compute, in the form that the kernels and the fallback both take.

Letters, beside those of options.py: Hk key heads and Hv value heads, of sizes Dk and Dv.
"""

from typing import NamedTuple

from torch import Tensor

from ds_ops.options import Norm


class DeltaShape(NamedTuple):
    """Each key head serves Hv / Hk adjacent value heads."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Of Q, K and V together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


class DeltaNet(NamedTuple):
    """All that lies between a delta net's two projections. The first gives a token its q, k, v, z, b and a.

    q, k and v pass a causal convolution of each channel, and SiLU. q and k get unit length, with 1e-6 added to their
    sums of squares. A value head multiplies its matrix M by exp(-exp(`decay_log`) x softplus(a + `decay_bias`)), adds
    the outer product of k and sigmoid(b) x (v - M^T k), and gives norm(M^T q / sqrt(Dk)) x SiLU(z).
    """

    shape: DeltaShape
    filters: Tensor  # [channels, taps], for all of Q, then K, then V. The last tap meets the newest token
    decay_log: Tensor  # [Hv]
    decay_bias: Tensor  # [Hv]
    norm: Norm  # an RMS norm of each value head, with a weight
    # The projection has each key head's q, k, vs and zs together, and then each one's bs and as.
    # Otherwise it has all of q, then all of k, and so on.
    by_key_head: bool = False


class DeltaStates(NamedTuple):
    """What one layer remembers, with a slot for each sequence."""

    matrices: Tensor  # float32 [slots, Hv, Dk, Dv]
    # [slots, Hv, 2 x Dk + Dv, taps]: the last inputs of the convolution, the newest last. Each value head has its own
    # copy of its q and k, so that no two blocks of a kernel share any.
    history: Tensor


class DeltaRuns(NamedTuple):
    """Which of a call's tokens go on from which slots.

    A sequence of length 0 starts from zeros, whatever its source holds. One with a negative length, or with a slot that
    does not exist, changes nothing and gives NaN. So do the tokens past the last of `cu_seqlens`. One that brings no
    token changes nothing.
    """

    lengths: Tensor | int  # int32 [B], or one for all: the tokens before this call
    cu_seqlens: Tensor | None = None  # int32 [B + 1], for one flat row [1, total] of tokens
    # int32 [2, B]: the slot that each reads, and the one that it writes, which no other sequence reads or writes.
    # By default both are its number.
    slots: Tensor | None = None
    is_trial: bool = False  # the states stay as they are, as for drafts
    accepted: Tensor | None = None  # int32 [B]: only so many of a rectangle's tokens count, and there is no result
    place: Tensor | None = None  # int64 [2]: the addresses of the states, for a graph that follows them as they move


class Latent(NamedTuple):
    """How latent attention makes keys and values of what it stores: a latent of R channels and one rotary key.

    A query has N plain channels and then its rotary ones. A head's key is `up[h, :N]` times the latent, followed by the
    rotary key, and its value is `up[h, N:]` times the latent.
    """

    norm: Norm  # an RMS norm with a weight, which a new latent passes before it is stored
    up: Tensor  # [H, N + Dv, R]
    splits_pairs: bool = False  # once turned, the first channels of all rotary pairs come first, and then the second


class LongChunk(NamedTuple):
    """A sequence of a ragged batch that brings so many tokens that its keys and values are worth making."""

    sequence: int
    first: int  # its place among the batch's tokens
    tokens: int
    keys: int  # with the new ones
