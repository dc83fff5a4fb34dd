"""Writes random checkpoints in each maker's format, with none of ds_ops' code, and gives the models that they mean."""

import json
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import ds_ops
from ds_ops.fallback import quantized
from ds_ops.loading.quantized.layers import quantized_experts
from tests.models.twins import random_model
from tests.ops.quantized import random_codes, values_of

# The MLP's width ends inside a block of 128, and two ranks' heads meet inside one.
SIZES = {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 6, "num_key_value_heads": 2}


def words(codes, bits=4, order=None):
    """Packs each row's codes, which have no sign, into int32. `order` has the code that each place of a word holds."""
    runs = codes.long().unflatten(1, (-1, 32 // bits))
    runs = runs if order is None else runs[..., order]
    return (runs << torch.arange(0, 32, bits)).sum(2).int()


def fp8(plain):
    return {
        "weight": plain.codes,
        "weight_scale_inv": plain.scales.squeeze() if plain.scales.numel() == 1 else plain.scales,
    }


def compressed(plain, packs=False):
    tensors = {"weight_scale": plain.scales.flatten() if plain.scales.numel() == 1 else plain.scales}
    if plain.format == "int4" or packs:
        packed = words(plain.codes) if plain.format == "int4" else words(plain.codes.long() + 128, 8)
        tensors |= {"weight_packed": packed, "weight_shape": torch.tensor(plain.codes.shape)}
    else:
        tensors |= {"weight": plain.codes, "input_scale": torch.ones(1)}
    if plain.zeros is not None:
        tensors["weight_zero_point"] = words(plain.zeros.t()).t()
    return tensors if plain.groups is None else tensors | {"weight_g_idx": plain.groups.int()}


def awq(plain):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    codes, zeros = (words(each.t(), order=order) for each in (plain.codes, plain.zeros))
    return {"qweight": codes, "qzeros": zeros, "scales": plain.scales.t()}


def gptq(plain, version):
    bits = 4 if plain.format == "int4" else 8
    zeros = torch.full(plain.scales.shape, 2 ** (bits - 1)) if plain.zeros is None else plain.zeros
    zeros = words(zeros.t(), bits).long() - (version == 1) * (0x11111111 if bits == 4 else 0x01010101)
    groups = torch.arange(plain.codes.shape[1]) // plain.block[1] if plain.groups is None else plain.groups
    codes = words(plain.codes.long() + 128 * (bits == 8), bits).t()
    return {"qweight": codes, "qzeros": zeros.int(), "scales": plain.scales.t(), "g_idx": groups.int()}


def _compressed(form, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    settings = {"quant_method": "compressed-tensors", "format": form, "quantization_status": "compressed"}
    return settings | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}


_FP8 = partial(_compressed, "float-quantized", type="float", num_bits=8)
_INT4 = partial(_compressed, "pack-quantized", type="int", num_bits=4)
_INT8 = {"type": "int", "num_bits": 8}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
_V1, _V2 = partial(gptq, version=1), partial(gptq, version=2)

# The scheme of `random_codes`, the layout of a layer's tensors, and the quantization_config.
KINDS = {
    "fp8 blocks": ("fp8 block", fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "fp8 tensor": ("fp8 tensor", fp8, {"quant_method": "fp8", "weight_block_size": None}),
    "compressed fp8 tensor": ("fp8 tensor", compressed, _FP8(strategy="tensor")),
    "compressed fp8 channel": ("fp8 channel", compressed, _FP8({"type": "float", "num_bits": 8}, strategy="channel")),
    "compressed fp8 blocks": ("fp8 block", compressed, _FP8(strategy="block", block_structure=[128, 128])),
    "compressed int8": ("int8 channel", compressed, _compressed("int-quantized", _INT8, strategy="channel", **_INT8)),
    "compressed int8 packed": (
        "int8 g64",
        partial(compressed, packs=True),
        _compressed("pack-quantized", strategy="group", group_size=64, **_INT8),
    ),
    "compressed int4": ("int4 g128", compressed, _INT4(strategy="group", group_size=128)),
    "compressed int4 channel": ("int4 channel", compressed, _INT4(strategy="channel")),
    "compressed int4 zeros": ("int4 g32 zeros", compressed, _INT4(strategy="group", group_size=32, symmetric=False)),
    "compressed int4 order": ("int4 g128", compressed, _INT4(strategy="group", group_size=128, actorder="group")),
    "awq": ("int4 g64 zeros", awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}),
    "gptq v1": ("int4 g64 zeros", _V1, _GPTQ),
    "gptq v2": ("int4 g64 zeros", _V2, _GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq order": ("int4 g64 zeros", _V1, _GPTQ | {"desc_act": True}),
    "gptq channel": ("int4 channel", _V1, _GPTQ | {"group_size": -1, "sym": True}),
    "gptq int8": ("int8 g64", _V1, _GPTQ | {"bits": 8, "sym": True}),
}


def save_quantized(folder, kind, model=None, plain_layers=("lm_head",), **settings):
    """Gives the untouched model in float32, with the weights that the checkpoint stands for."""
    scheme, layout, description = KINDS[kind]
    model = model or random_model("llama", attention_bias=True, **SIZES)
    tensors = model.state_dict()
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and name not in plain_layers:
            matrix = module.weight.data.t() if isinstance(module, Conv1D) else module.weight.data
            plain = random_codes(scheme, *matrix.shape)
            if kind.endswith("order"):  # the layers of one input have one order
                places = torch.randperm(matrix.shape[1], generator=torch.Generator().manual_seed(0))
                plain = plain._replace(groups=places // plain.block[1])
            matrix.copy_(values_of(plain))
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{ending}": tensor for ending, tensor in layout(plain).items()}
    model.config.save_pretrained(folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, lambda config: config.update(quantization_config=description | settings))
    return model


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def load(folder, device, dtype=torch.float32, **settings):
    return ds_ops.load(folder, dtype=dtype, keep_module_on_host=device.type == "cpu", **settings)


def with_weights_of(engine, untouched):
    """Gives the untouched model the values of an engine's quantised layers."""
    for name, module in untouched.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            ours = engine.module.get_submodule(name)
            is_turned = isinstance(module, Conv1D) and not isinstance(ours, Conv1D)
            module.weight.data.copy_(ours.weight.t() if is_turned else ours.weight.clone())
    for name, experts in quantized_experts(engine.module).items():
        for stem, weight in zip(("gate_up_proj", "down_proj"), experts.quantized, strict=True):
            values = values_of(quantized.unpack(weight)).unflatten(0, (experts.num_experts, -1))
            plain = untouched.get_submodule(name)
            plain.get_parameter(stem).data.copy_(values.mT if plain.is_transposed else values)
    return untouched
