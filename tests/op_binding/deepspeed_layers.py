"""A stack of DeepSpeed's inference layers with random weights, beside the same stack written from its definition."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import torch
from deepspeed.ops.transformer.inference import DeepSpeedInferenceConfig, DeepSpeedTransformerInference
from deepspeed.ops.transformer.inference.ds_mlp import DeepSpeedMLP
from deepspeed.utils.types import GATED_ACTIVATION_TYPES, ActivationFuncType, NormType

from tests import oracle

LAYERS, HEADS, HEAD_SIZE, WIDTH, INNER = 2, 4, 64, 256, 384
ACTIVATIONS = {
    ActivationFuncType.GELU: lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    ActivationFuncType.ReLU: lambda x: x.clamp(min=0),
    ActivationFuncType.GATED_GELU: lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    ActivationFuncType.GATED_SILU: lambda x: x / (1 + (-x).exp()),
}


def normalized(x, weight, bias, epsilon, centred=True):
    if centred:
        x = x - x.mean(-1, keepdim=True)
    x = x / ((x * x).mean(-1, keepdim=True) + epsilon).sqrt() * weight
    return x + bias if centred else x


class Stack:
    """`without` names the parameters that are None. The other keywords go to DeepSpeed's config."""

    def __init__(self, device, dtype, *, without=(), **settings):
        torch.manual_seed(0)
        self.device, self.dtype = device, dtype
        settings = {"layer_norm_eps": 0.01, "return_tuple": False, "max_out_tokens": 32} | settings
        configs = [
            DeepSpeedInferenceConfig(WIDTH, INNER, HEADS, LAYERS, dtype=dtype, **settings) for _ in range(LAYERS)
        ]
        self.config = configs[0]
        self.kv_heads = self.config.num_kv if self.config.num_kv > 0 else HEADS
        self.is_gated = self.config.mlp_act_func_type in GATED_ACTIVATION_TYPES
        self.layers = [DeepSpeedTransformerInference(config) for config in configs]
        self.weights = [self._random_weights() | dict.fromkeys(without) for _ in configs]
        for layer, weights in zip(self.layers, self.weights, strict=True):
            self._load(layer, weights)

    def noise(self, *shape, scale=1.0):
        return (scale * torch.randn(shape)).to(self.device, self.dtype)

    def __call__(self, x, **keywords):
        x = x.clone()  # a layer with biases overwrites its input
        for layer in self.layers:
            x = layer(x, **keywords)
        return x

    def on_two_ranks(self, x, **keywords):
        """The output for a prompt, with each MLP split in two. Sums stand in for the all-reduces."""
        config = copy.copy(self.config)
        config.mp_size = 2

        def summed(ranks, attended, residual, *rest):
            # Only attention that the MLP reads has been summed over the ranks by now.
            seen = (attended, attended) if config.mlp_after_attn else (attended * 0.25, attended * 0.75)
            return sum(mlp(own, residual.clone(), *rest) for mlp, own in zip(ranks, seen, strict=True))

        for layer, weights in zip(self.layers, self.weights, strict=True):
            layer.mlp.forward = partial(summed, [self._mlp_of_rank(config, weights, rank) for rank in range(2)])
        return self(x, **keywords)

    def check(self, actual, x, **terms):
        oracle.assert_accurate(actual, lambda dtype: self.defined(x.to(dtype), **terms), "the layers' output")

    def defined(self, x, **terms):
        """The output for whole sequences, in the dtype of x."""
        for weights in self.weights:
            cast = {name: 0 if tensor is None else tensor.to(x.dtype) for name, tensor in weights.items()}
            x = self._layer(x, SimpleNamespace(**cast), weights["attn_nw"] is None, terms)
        return x

    def _layer(self, x, w, shares_norm, terms):
        config = self.config
        kind = config.epsilon, config.norm_type == NormType.LayerNorm
        if not config.pre_layer_norm:
            x = normalized(x + self._attention(x, w, **terms), w.attn_nw, w.attn_nb, *kind)
            return normalized(x + self._mlp(x, w), w.norm_w, w.norm_b, *kind)
        normed = normalized(x, w.norm_w, w.norm_b, *kind)
        attended = x + self._attention(normed, w, **terms)
        if not shares_norm:
            normed = normalized(attended if config.mlp_after_attn else x, w.attn_nw, w.attn_nb, *kind)
        return attended + self._mlp(normed, w)

    def _attention(self, x, w, keep=None, alibi=None, positions=None):
        config, (batch, tokens, _) = self.config, x.shape
        qkv = x @ w.attn_qkvw + w.attn_qkvb
        if config.bigscience_bloom:
            q, k, v = qkv.unflatten(2, (HEADS, 3, HEAD_SIZE)).unbind(3)
        else:
            q, k, v = qkv.unflatten(2, (-1, HEAD_SIZE)).split((HEADS, self.kv_heads, self.kv_heads), 2)
        if config.rotary_dim > 0:
            exponents = torch.arange(0, config.rotary_dim, 2, dtype=torch.float64) / config.rotary_dim
            positions = torch.arange(tokens)[None] if positions is None else positions
            q, k = (oracle.rotate(t, positions, config.rope_theta**-exponents, not config.rotate_half) for t in (q, k))
        attended = oracle.attention(
            q,
            k,
            v,
            causal=config.triangular_masking,
            window=config.window_size if config.local_attention else None,
            mask=None if keep is None else keep[:, None, None].bool(),
            key_bias=None if alibi is None else alibi.view(batch, HEADS, 1, tokens),
        )
        return attended.flatten(2) @ w.attn_ow + w.attn_ob

    def _mlp(self, x, w):
        x, activation = x @ w.inter_w + w.inter_b, ACTIVATIONS[self.config.mlp_act_func_type]
        x = x[..., :INNER] * activation(x[..., INNER:]) if self.is_gated else activation(x)
        return x @ w.output_w + w.output_b

    def _random_weights(self):
        """By DeepSpeed's names, with each matrix as [inputs, outputs]."""
        shapes = {
            "attn_qkv": (WIDTH, (HEADS + 2 * self.kv_heads) * HEAD_SIZE),
            "attn_o": (WIDTH, WIDTH),
            "inter_": (WIDTH, INNER << self.is_gated),
            "output_": (INNER, WIDTH),
        }
        weights = {}
        for name, (inputs, outputs) in shapes.items():
            weights[f"{name}w"] = self.noise(inputs, outputs, scale=inputs**-0.5)
            weights[f"{name}b"] = self.noise(outputs, scale=0.5)
        for name in ("norm_", "attn_n"):
            weights[f"{name}w"], weights[f"{name}b"] = 1 + self.noise(WIDTH, scale=0.2), self.noise(WIDTH, scale=0.2)
        return weights

    def _mlp_of_rank(self, config, weights, rank):
        mlp = DeepSpeedMLP(config)
        for name in ("attn_nw", "attn_nb", "inter_w", "inter_b", "output_w", "output_b"):
            tensor = weights[name]
            if tensor is not None and name.startswith("inter"):
                tensor = tensor.unflatten(-1, (-1, 2, INNER // 2))[..., rank, :].flatten(-2)
            elif name == "output_w":
                tensor = tensor.chunk(2)[rank]
            setattr(mlp, name, None if tensor is None else torch.nn.Parameter(tensor.contiguous(), False))
        return mlp

    def _load(self, layer, weights):
        if self.config.set_empty_params:  # the layer joins these at each call
            weights = weights | dict.fromkeys(("attn_qkvw", "attn_qkvb", "inter_w", "inter_b")) | _apart(weights)
        for name, tensor in weights.items():
            if tensor is not None:
                tensor = torch.nn.Parameter((tensor.t() if self.config.transposed_mode else tensor).contiguous(), False)
            (owner,) = (part for part in (layer, layer.attention, layer.mlp) if hasattr(part, name))
            setattr(owner, name, tensor)


def _apart(weights):
    parts = {}
    for whole, names in (("attn_qkv", ("attn_q", "attn_k", "attn_v")), ("inter_", ("inter_up_", "inter_gate_"))):
        for end in "wb":
            if (tensor := weights[whole + end]) is not None:
                parts |= zip((name + end for name in names), tensor.chunk(len(names), -1), strict=True)
    return parts
