"""Adapters on two real ranks, against PEFT on the whole model."""

import copy

import pytest
import torch.distributed as dist

import ds_ops
from tests.batching.test_adapters import assert_each_gets_its_own, models_for
from tests.loading.quantized.checkpoints import load, save_quantized
from tests.models.adapters import saved, with_adapter
from tests.models.twins import inject
from tests.parallel.test_tensor_parallel import TWO, uneven_model


def serves(engine, untouched, folder):
    models = models_for(untouched.to(engine.device), {"own": folder})
    with ds_ops.Batcher(engine, cache_tokens=256, adapters={"own": folder}) as batcher:
        assert_each_gets_its_own(batcher, models)


def serves_plain(model, folder, device):
    serves(inject(copy.deepcopy(model), device, **TWO), model, folder)


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt_neox", "bloom", "gptj"])
def test_each_rank_takes_its_share_of_a_folder(ranks, device, tmp_path, family):
    model = uneven_model(family)
    ranks.run(serves_plain, model, saved(model, tmp_path), device)


def serves_quantized(checkpoint, untouched, folder, device):
    serves(load(checkpoint, device, **TWO), untouched, folder)


def test_shares_of_quantised_weights_take_theirs(ranks, device, tmp_path):
    untouched = save_quantized(tmp_path / "model", "awq")
    ranks.run(serves_quantized, tmp_path / "model", untouched, saved(untouched, tmp_path / "adapter"), device)


def refuses(model, folder, device):
    with pytest.raises(ValueError, match="no rule for PEFT's adapters"):
        inject(with_adapter(model, folder), device, **TWO)
    engine = inject(model, device, **TWO)
    with pytest.raises(ValueError, match="lacks adapter_config" if dist.get_rank() else "another rank"):
        ds_ops.Batcher(engine, cache_tokens=64, adapters={"own": folder + "-absent" * dist.get_rank()})


def test_all_ranks_refuse_a_peft_model_and_a_folder_that_one_lacks(ranks, device, tmp_path):
    model = uneven_model("llama")
    ranks.run(refuses, model, saved(model, tmp_path), device)
