"""Loads the weights that `init_inference` is told of.

transformers loads them into a second model, the donor: it renames and merges keys, ties weights, and computes the
buffers that no checkpoint holds. Only a donor that proves complete hands its tensors to the user's model.
Quantised layers pass it by, and take the place of plain ones at the end.
"""

import copy
import logging
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.inference.config import DeepSpeedInferenceConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_ops.loading.cache_scales import set_cache_scales
from ds_ops.loading.checkpoint.files import read_json, weight_files
from ds_ops.loading.checkpoint.tensors import read_tensors
from ds_ops.loading.families import family_of
from ds_ops.loading.quantized import layers
from ds_ops.loading.quantized.contents import Contents, read_contents
from ds_ops.loading.quantized.description import Description, read_description, stated
from ds_ops.loading.quantized.layers import Placement
from ds_ops.loading.weights import JOINED, named_tensors
from ds_ops.options import WeightFormat

_NAMES_SHOWN = 3
_CPU = torch.device("cpu")


def read_weights(
    model: nn.Module, config: DeepSpeedInferenceConfig, weights: WeightFormat | None, place: Placement
) -> Callable[[], None]:
    """Raises unless the model will have all its weights. Only the function that it returns changes the model.

    A plain checkpoint is rounded to `weights`.
    """
    if config.checkpoint is None:
        if on_meta := [name for name, tensor in named_tensors(model).items() if tensor.is_meta]:
            raise ValueError(
                f"ds_ops cannot inject this {type(model).__name__}: it has {_some(on_meta)} on the meta device: "
                "pass checkpoint=, or load the model with from_pretrained and no device_map"
            )
        return lambda: None

    try:
        _check_loadable(model)
        files = weight_files(config.checkpoint, config.base_dir)
        donor, contents = _read(model, files, _description(model, files), weights, config.dtype, place)
        _check_same_parts(model, donor)
    except (ValueError, OSError) as error:
        source = f"checkpoint={config.checkpoint!r}" if isinstance(config.checkpoint, str) else "the checkpoint"
        raise ValueError(f"ds_ops cannot load {source} into this {type(model).__name__}: {error}") from error.__cause__

    # Weights that stay on the host must not change with their file. Those bound for a GPU go there straight from it.
    stays_on_host = config.keep_module_on_host or get_accelerator().device_name() == "cpu"
    return partial(_take_tensors, model, donor, contents, stays_on_host)


def read_model(
    skeleton: Any,
    files: list[Path],
    description: Description | None,
    weights: WeightFormat | None,
    dtype: torch.dtype,
    place: Placement,
) -> Any:
    """A new model of the class and the config of `skeleton`, which may be on the meta device."""
    # As `from_pretrained` does, it passes over a plain checkpoint's other parts, such as a vision tower.
    donor, contents = _read(skeleton, files, description, weights, dtype, place, allows_surplus=description is None)
    _take_tensors(donor, donor, contents, place.home == _CPU)
    return donor


def _check_loadable(model: nn.Module) -> None:
    if not isinstance(model, PreTrainedModel):
        raise ValueError("it is wrapped: load it with from_pretrained, and leave out checkpoint")
    if getattr(model, "is_quantized", False) or layers.quantized_layers(model) or layers.quantized_experts(model):
        raise ValueError("it is quantised already: build it from its config, or open the checkpoint with ds_ops.load")


def _description(model: Any, files: list[Path]) -> Description | None:
    """The checkpoint's own goes before the model's."""
    config, path = None, files[0].with_name("config.json")
    try:  # plain weights need no config, and quantised ones are refused without one
        config = read_json(path) if path.exists() else None
    except (OSError, ValueError) as error:
        logging.getLogger("ds_ops").warning("the model's own config is used in place of the checkpoint's: %s", error)
    settings = (config.get("quantization_config") if isinstance(config, dict) else None) or stated(model.config)
    return read_description(settings) if settings else None


def _read(
    model: Any,
    files: list[Path],
    description: Description | None,
    weights: WeightFormat | None,
    dtype: torch.dtype,
    place: Placement,
    allows_surplus: bool = False,
) -> tuple[nn.Module, Contents]:
    with torch.device(_CPU), torch.random.fork_rng(devices=[]):
        saved = _without_mtp_layers(read_tensors(files), model.config)
        contents = read_contents(model, saved, description, weights, dtype, place)
        return _donor(model, contents.tensors, dtype, allows_surplus), contents


def _without_mtp_layers(saved: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """DeepSeek's layers for multi-token prediction follow the model's own. transformers knows them in a few sizes."""
    if not (count := getattr(config, "num_nextn_predict_layers", None)):
        return saved
    further = tuple(f"model.layers.{config.num_hidden_layers + index}." for index in range(count))
    return {name: tensor for name, tensor in saved.items() if not name.startswith(further)}


def _donor(model: Any, saved: dict[str, Tensor], dtype: torch.dtype, allows_surplus: bool) -> nn.Module:
    cure = "build the model from the checkpoint's own class and config, and list all its files"
    config = copy.deepcopy(model.config)
    layers.forget_description(config)  # transformers would bring in a quantiser of its own
    try:
        donor, found = type(model).from_pretrained(
            None,
            config=config,
            state_dict=dict(saved),
            dtype=dtype,
            use_kernels=False,
            ignore_mismatched_sizes=True,  # so that they are reported below, by name
            output_loading_info=True,
        )
    except TypeError as error:
        raise ValueError(f"its config alone does not build it ({error}): load the weights yourself") from error
    except RuntimeError as error:
        raise ValueError(f"transformers cannot convert the weights ({error}): {cure}") from error

    misshapen = [f"{name} as {list(has)} for {list(needs)}" for name, has, needs in found["mismatched_keys"]]
    # Earlier releases of transformers saved the masks and frequencies that are now computed.
    computed = ("masked_bias", *(name.removeprefix(f"{donor.base_model_prefix}.") for name, _ in donor.named_buffers()))
    surplus = [name for name in found["unexpected_keys"] if not (allows_surplus or name.endswith(computed))]
    faults = {"lacks {}": found["missing_keys"], "has {}": misshapen, "has {}, which the model lacks": surplus}
    if said := [form.format(_some(names)) for form, names in faults.items() if names]:
        raise ValueError(f"the checkpoint {'; '.join(said)}: {cure}")
    return donor


def _check_same_parts(model: nn.Module, donor: nn.Module) -> None:
    own, given = named_tensors(model), named_tensors(donor)
    shapes = [{(name, tensor.shape) for name, tensor in tensors.items()} for tensors in (own, given)]
    if changed := {name for name, _ in shapes[0] ^ shapes[1]}:
        raise ValueError(
            f"the model differs from what its config describes, in {_some(changed)}: "
            "load the weights before you change the model, and leave out checkpoint"
        )
    first_names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if given[first := first_names.setdefault(id(parameter), name)] is not given[name]:
            raise ValueError(
                f"the model ties {name} to {first}, and the checkpoint does not: "
                "build the model untied, with tie_word_embeddings=False"
            )


def _take_tensors(model: Any, donor: nn.Module, contents: Contents, copies: bool) -> None:
    """Each tensor stays on its device, or leaves meta for the host. With `copies`, none remains part of a file."""
    copied = set(map(_address, contents.tensors.values())) if copies else set()
    for name, tensor in named_tensors(donor).items():
        path, _, attribute = name.rpartition(".")
        if attribute in ("weight", *JOINED) and path in contents.layers:
            continue
        owner = model.get_submodule(path)
        old = getattr(owner, attribute)
        tensor.data = tensor.data.to(_CPU if old.is_meta else old.device, copy=_address(tensor) in copied)
        setattr(owner, attribute, tensor.requires_grad_(old.requires_grad))
    for name, layer in contents.layers.items():
        layers.put_layer(model, name, layer)
    if contents.cache_scales and (family := family_of(model)):
        set_cache_scales(family.body_of(model), family, contents.cache_scales)
    layers.describe(model)
    model.eval()  # as from_pretrained does; a model built from a config would apply dropout


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _some(names: Collection[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
