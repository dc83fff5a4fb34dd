"""Random LoRA adapters that change a model's tokens, and PEFT's own model with them."""

import copy
import warnings

import peft
import torch

from tests.models.twins import EVERY_PICK

# Each kind has another rank, scale and set of layers.
KINDS = {
    "all": {"r": 8, "lora_alpha": 12},
    "patterns": {
        "r": 4,
        "lora_alpha": 3,
        "use_rslora": True,
        "rank_pattern": {"v_proj": 6, r"1\.mlp\.up_proj": 20},
        "alpha_pattern": {"down_proj": 5},
        "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
    },
    "last": {"r": 2, "lora_alpha": 6, "target_modules": ["k_proj", "o_proj", "gate_proj"], "layers_to_transform": [1]},
}


def fused_targets(family):
    """The linear layers on which the decoder computes an adapter."""
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    if family == "gemma4_text":
        return [*attention, "gate_proj", "up_proj", "down_proj"]
    nets = [f"in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba")]
    return [*attention, *nets, "out_proj", "q_a_proj", "kv_a_proj_with_mqa"] if family in EVERY_PICK else "all-linear"


def lora(**options):
    settings = {"target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**settings | options)


def saved(model, folder, seed=0, **options):
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # of Conv1D's layout, and of patterns beside rsLoRA
        peft.get_peft_model(copy.deepcopy(model), lora(**KINDS["all"] | options)).save_pretrained(folder)
    return str(folder)


def saved_kinds(model, folder):
    return {name: saved(model, folder / name, seed, **kind) for seed, (name, kind) in enumerate(KINDS.items())}


def with_adapter(model, folder):
    """A copy of the model, which PEFT has given the adapter."""
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)


def with_all(model, folders):
    """The model itself, in a PeftModel whose first adapter is active."""
    (name, folder), *others = folders.items()
    adapted = peft.PeftModel.from_pretrained(model, folder, adapter_name=name)
    for name, folder in others:
        adapted.load_adapter(folder, name)
    return adapted
