"""fla-core's kernels on the inputs of `ops.mix_delta`. Importing this module needs fla-core and Triton."""

import torch
from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd
from torch import Tensor

from ds_ops.mixer_options import DeltaNet


class FlaLayer:
    """One call's inputs as fla takes them without a copy: each dense, as if from a projection of its own.

    A step goes on from `matrices` and from `history` [B, channels, taps]. A prompt starts from zeros.
    """

    def __init__(self, net: DeltaNet, projected: Tensor, matrices: Tensor, history: Tensor, v_first: bool) -> None:
        key_heads, value_heads, key_size, value_size, _ = net.shape
        self._net, self._is_step = net, projected.shape[1] == 1
        self._widths = [key_heads * key_size, key_heads * key_size, value_heads * value_size]
        qkv, *gates = projected.split([net.shape.channels, value_heads * value_size, value_heads, value_heads], 2)
        self._z, self._b, self._a = map(_dense_copy, gates)
        # One token's q, k and v stay dense when they are split, so one convolution does. For more, three spare a copy.
        parts = [net.shape.channels] if projected.shape[:2] == (1, 1) else self._widths
        self._inputs = list(map(_dense_copy, qkv.split(parts, 2)))
        self._histories = list(map(_dense_copy, history.split(parts, 1)))
        self._filters = net.filters.split(parts)
        self._matrices = _dense_copy(matrices.mT if v_first else matrices)
        self._options = {
            "scale": key_size**-0.5,
            "A_log": net.decay_log,
            "dt_bias": net.decay_bias,
            "use_qk_l2norm_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
            "state_v_first": v_first,
        }

    def __call__(self) -> Tensor:
        return self.normalize(self.apply_rule(*self.convolve()))

    def convolve(self) -> list[Tensor]:
        """q, k and v, each [B, S, heads, size]."""
        parts = [
            causal_conv1d_update(x, history, weight=filters, activation="silu")[0]
            if self._is_step
            else causal_conv1d(x, filters, output_final_state=True, activation="silu")[0]
            for x, history, filters in zip(self._inputs, self._histories, self._filters, strict=True)
        ]
        q, k, v = parts[0].split(self._widths, 2) if len(parts) == 1 else parts
        _, _, key_size, value_size, _ = self._net.shape
        return [q.unflatten(2, (-1, key_size)), k.unflatten(2, (-1, key_size)), v.unflatten(2, (-1, value_size))]

    def apply_rule(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        options = {"g": self._a, "beta": self._b, **self._options}
        out: Tensor
        if self._is_step:  # the public function cannot keep the state in place, which a CUDA graph needs
            options |= {"initial_state": self._matrices, "inplace_final_state": True}
            out, _ = fused_recurrent_gated_delta_rule_fwd(q, k, v, **options)
        else:
            out, _ = chunk_gated_delta_rule(q, k, v, output_final_state=True, use_gate_in_kernel=True, **options)
        return out

    def normalize(self, mixed: Tensor) -> Tensor:
        norm = self._net.norm
        out: Tensor = rms_norm_gated(mixed, self._z.view_as(mixed), norm.weight, None, eps=norm.eps)
        return out.flatten(2)


def _dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
