"""The kernels that generation asks for on a GPU are those that a build ahead of time has. This needs no GPU."""

import copy
import functools
from unittest.mock import Mock

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ds_ops import Batcher, GlideLlamaConfig, GlideLlamaForCausalLM, Rotary, Sampling, attention_with_cache, jit, ops
from ds_ops.commands import parser
from ds_ops.commands.model_needs import model_needs
from ds_ops.fallback import quantized
from ds_ops.inject import named_model
from ds_ops.jit.variants import HOPPER, prebuilt_variants
from ds_ops.loading.families.experts import WITH_EXPERTS
from ds_ops.ops import (
    adapters,
    attention_kernels,
    choice,
    choice_kernels,
    delta,
    experts,
    kernels,
    latent,
    layer_kernels,
    quantized_kernels,
)
from ds_ops.options import Norm, Projection
from tests.loading.eagle_checkpoints import write_eagle
from tests.loading.quantized.checkpoints import save_quantized
from tests.loading.quantized.test_cache import save_calibrated
from tests.loading.quantized.test_experts import CUT_BLOCKS, save_experts
from tests.models import vision_language
from tests.models.adapters import lora, saved
from tests.models.twins import EVERY_FAMILY, FAMILIES, VOCABULARY, inject, left_padded, random_model
from tests.ops.delta import DeltaLayer
from tests.ops.harness import Target
from tests.ops.latent import LatentCall
from tests.ops.quantized import random_codes

CPU = torch.device("cpu")
AMPERE = (8, 0)
FEATURES = {"gemma2": ["softcap"], "bloom": ["alibi"], **{family: ["experts"] for family in WITH_EXPERTS}}
WITHOUT_TREES = {"qwen3_5_text": ["delta"], "deepseek_v3": ["latent", "experts"]}
FEATURES |= WITHOUT_TREES


def pretend_arch(monkeypatch, arch):
    for module in (kernels, attention_kernels):
        monkeypatch.setattr(module, "arch_of", lambda _: arch)


@pytest.fixture
def extension():
    extension = Mock()
    extension.Kernel.return_value.scratch_bytes.return_value = 0
    extension.Kernel.return_value.partition_bytes.return_value = 0
    extension.Kernel.return_value.delta_bytes.return_value = 0
    extension.Kernel.return_value.attend.return_value = True
    return extension


@pytest.fixture
def asked(monkeypatch, extension):
    """Each op picks its kernel as it would on a GPU and launches a stand-in. The fallback then gives the result."""
    variants = set()

    def libraries(wanted, arch):
        variants.update(wanted)
        return ["nowhere"] * len(wanted)

    def run(kernel, fallback, device, head_size, *arguments, fp8_cache=False):
        kernel(*(each.clone() if isinstance(each, torch.Tensor) else each for each in arguments))
        return fallback(*arguments)

    monkeypatch.setenv("DS_OPS_BACKEND", "fallback")
    monkeypatch.setattr(jit, "extension", lambda: extension)
    monkeypatch.setattr(jit, "libraries", libraries)
    monkeypatch.setattr(choice, "run", run)
    load = kernels.load.__wrapped__

    @functools.cache
    def load_without_a_gpu(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(multi_processor_count=132))
            return load(*arguments, **options)

    for module in (quantized_kernels, choice_kernels, experts, delta, latent, adapters):
        monkeypatch.setattr(module, "load", load_without_a_gpu)
    for module in (attention_kernels, layer_kernels):
        monkeypatch.setattr(module, "load", load_without_a_gpu)
        monkeypatch.setattr(module, "empty", lambda like, shape, _: like.new_empty(shape))
    return variants


@pytest.mark.parametrize(
    ("family", "dtype", "arch"),
    [
        *((family, "bfloat16", HOPPER) for family in FAMILIES),
        ("llama", "float32", HOPPER),
        ("bloom", "float32", AMPERE),
        ("gemma2", "bfloat16", AMPERE),
    ],
    ids=str,
)
def test_a_build_has_every_kernel_that_a_family_generates_with(asked, monkeypatch, family, dtype, arch):
    pretend_arch(monkeypatch, arch)
    model, features = random_model(family), FEATURES.get(family, [])
    drafter = random_model("llama") if "delta" in features else copy.deepcopy(model)  # a drafter may keep no states
    generate = functools.partial(inject(model, CPU, getattr(torch, dtype)).generate, max_new_tokens=2)
    alone, padded = left_padded([20], CPU), left_padded([3, 20], CPU)
    generate(**alone, do_sample=True)
    generate(**padded, num_beams=2)
    generate(**padded, prompt_lookup_num_tokens=15)
    generate(**alone, assistant_model=drafter, num_assistant_tokens=2)
    for lengths in ([3, 20], [2, 5]):
        generate(**{name: rows.flip(1) for name, rows in left_padded(lengths, CPU).items()})
    head_size = getattr(model.config, "qk_head_dim", 64)  # latent attention expands a prompt's keys to that size
    assert asked <= set(prebuilt_variants(arch, dtype, head_size, features))
    if family in WITHOUT_TREES:
        return

    for inputs in (alone, padded):
        generate(**inputs, assistant_model=drafter, num_assistant_tokens=2, cape=True)
    assert any(variant.tree for variant in asked)
    assert asked <= set(prebuilt_variants(arch, dtype, 64, [*features, "tree"]))


@pytest.mark.parametrize(
    ("family", "dtype", "arch"),
    [("llama", "bfloat16", HOPPER), ("gemma2", "float16", AMPERE), ("bloom", "float32", HOPPER)],
    ids=str,
)
def test_a_batcher_compiles_at_its_start_all_that_it_needs_and_a_build_has_that(
    asked, monkeypatch, family, dtype, arch
):
    pretend_arch(monkeypatch, arch)
    with Batcher(inject(random_model(family), CPU, getattr(torch, dtype)), cache_tokens=128) as batcher:
        at_start = set(asked)
        batcher.generate([[1], [2] * 40], Sampling(max_new_tokens=3, presence_penalty=1))
    assert asked == at_start <= set(prebuilt_variants(arch, dtype, 64, [*FEATURES.get(family, []), "paged", "ragged"]))


@pytest.mark.parametrize("arch", [AMPERE, HOPPER], ids=str)
def test_a_large_batch_on_an_fp8_cache_gets_teams_on_hopper_and_they_are_compiled_ahead(asked, monkeypatch, arch):
    pretend_arch(monkeypatch, arch)
    ops.prepare_batching(CPU, torch.bfloat16, 64, 4, softcap=False, alibi=False, fp8_cache=True)
    prepared, pages = set(asked), torch.zeros(2, 64, 8, 16, 64).to(torch.float8_e4m3fn)
    for batch in (63, 64):
        asked.clear()
        q, state = torch.zeros(batch, 1, 32, 64).bfloat16(), {"cache_lengths": torch.ones(batch).int()}
        attention_with_cache(q, *pages, block_table=torch.arange(batch).int()[:, None], **state)
        assert any(variant.teams for variant in asked) == (batch == 64 and arch == HOPPER)
        assert asked <= prepared <= set(prebuilt_variants(arch, "bfloat16", 64, ["paged", "ragged", "fp8_cache"]))
        asked.clear()
        attention_with_cache(q, *pages[:, :batch], **state)
        assert any(variant.teams for variant in asked) == (batch == 64 and arch == HOPPER)
        assert asked <= set(prebuilt_variants(arch, "bfloat16", 64, ["fp8_cache"]))


def test_the_kernel_of_adapters_is_a_feature_and_is_compiled_ahead_where_there_are_any(asked, monkeypatch, tmp_path):
    pretend_arch(monkeypatch, HOPPER)
    kernel, folder = jit.Variant("adapt", "bfloat16"), saved(random_model("llama"), tmp_path)
    engine = inject(random_model("llama"), CPU, torch.bfloat16)
    assert kernel not in asked and kernel not in prebuilt_variants(HOPPER, "bfloat16", 64, [])
    Batcher(engine, cache_tokens=64, adapters={"own": folder}).close()
    asked.remove(kernel)
    inject(peft.get_peft_model(random_model("llama"), lora()), CPU, torch.bfloat16)
    assert kernel in asked and kernel in prebuilt_variants(HOPPER, "bfloat16", 64, ["adapters"])


def random_glide():
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 1, "vocab_size": VOCABULARY}
    target = {"large_hidden_size": 96, "large_num_attention_heads": 4, "large_head_dim": 64}
    return GlideLlamaForCausalLM(GlideLlamaConfig(num_hidden_layers=2, **sizes, **target)).eval()


def test_a_glide_drafter_needs_no_further_kernel(asked, monkeypatch):
    pretend_arch(monkeypatch, HOPPER)
    drafter, engine = random_glide(), inject(random_model("llama"), CPU, torch.bfloat16)
    asked.clear()
    for lengths in ([1], [20], [3, 20]):
        engine.generate(**left_padded(lengths, CPU), assistant_model=drafter, max_new_tokens=3)
    assert asked and asked <= set(prebuilt_variants(HOPPER, "bfloat16", 64, []))


@pytest.mark.parametrize("arch", [AMPERE, HOPPER], ids=str)
@pytest.mark.parametrize("head_size", [64, 200, 320])
def test_the_paged_feature_has_the_kernels_of_a_paged_cache(asked, monkeypatch, arch, head_size):
    pretend_arch(monkeypatch, arch)
    pages = torch.zeros(2, 2, 1, 16, head_size, dtype=torch.bfloat16)
    state = {"cache_lengths": torch.zeros(1, dtype=torch.int32), "block_table": torch.tensor([[1, 0]]).int()}
    for tokens in (1, 16, 20):
        q, k = (torch.zeros(1, tokens, heads, head_size, dtype=torch.bfloat16) for heads in (4, 1))
        attention_with_cache(q, *pages, k, k, rotary=Rotary(torch.ones(4)), **state)
    assert asked and asked <= set(prebuilt_variants(arch, "bfloat16", head_size, ["paged"]))


@pytest.mark.parametrize("arch", [AMPERE, HOPPER], ids=str)
@pytest.mark.parametrize(
    ("dtype", "head_size"), [("bfloat16", 64), ("bfloat16", 200), ("bfloat16", 512), ("float32", 64)]
)
def test_the_ragged_feature_has_the_kernels_of_a_ragged_batch(asked, monkeypatch, arch, dtype, head_size):
    pretend_arch(monkeypatch, arch)
    zeros = functools.partial(torch.zeros, dtype=getattr(torch, dtype))
    state = {"cache_lengths": torch.tensor([3, 0]).int(), "cu_seqlens_q": torch.tensor([0, 1, 21]).int()}
    for features, table in ((["ragged"], None), (["ragged", "paged"], torch.tensor([[1], [0]]).int())):
        for heads in (4, 40):
            q, k = zeros(21, heads, head_size), zeros(21, 1, head_size)
            attention_with_cache(q, *zeros(2, 2, 1, 32, head_size), k, k, block_table=table, **state)
        assert any(variant.ragged for variant in asked)
        assert asked <= set(prebuilt_variants(arch, dtype, head_size, features))


@pytest.mark.parametrize("arch", [AMPERE, HOPPER], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("scheme", ["fp8 tensor", "fp8 block", "int8 channel", "int4 g128"])
def test_a_format_of_weights_is_a_feature_and_is_compiled_before_its_first_call(
    asked, monkeypatch, arch, dtype, scheme
):
    pretend_arch(monkeypatch, arch)
    weight = quantized.pack(random_codes(scheme, 256, 256)._replace(rounds_tokens=True))
    ops.prepare_quantized(CPU, getattr(torch, dtype), [(weight.format, weight.group)])
    prepared = asked | set(prebuilt_variants(arch, dtype, 64, []))
    asked.clear()
    for tokens in (1, 20, 200, 600):
        x = torch.ones(1, tokens, 256, dtype=getattr(torch, dtype))
        ops.project(x, Projection((weight,), (None,), "silu", True), norm=Norm(False, None, None, 1e-5))
    assert any(variant.weights for variant in asked)
    assert asked <= prepared <= set(prebuilt_variants(arch, dtype, 64, [weight.format]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_delta_feature_has_the_kernels_of_a_delta_net(asked, monkeypatch, dtype):
    pretend_arch(monkeypatch, HOPPER)
    layer = DeltaLayer(Target(CPU, None), 1, dtype=getattr(torch, dtype))
    for tokens in (1, 20):
        ops.mix_delta(layer.projection(1, tokens), layer.net, layer.states, layer.runs(0))
    ops.gate(*torch.ones(2, 1, 1, 1, 8, dtype=layer.dtype))
    assert asked == set(prebuilt_variants(HOPPER, dtype, 64, ["delta"])) - set(prebuilt_variants(HOPPER, dtype, 64, []))


@pytest.mark.parametrize("arch", [AMPERE, HOPPER], ids=str)
def test_the_latent_feature_has_the_kernels_of_latent_attention(asked, monkeypatch, arch):
    pretend_arch(monkeypatch, arch)
    call = functools.partial(LatentCall, Target(CPU, None), lengths=[5], heads=1)
    for tokens in (1, 20):
        for mask in (None, torch.ones(1, 1, 1, 25, dtype=torch.bool)):
            ops.attend_latent(*call(tokens, is_exact=True).arguments(mask))
    assert any(variant.latent for variant in asked)
    assert asked <= set(prebuilt_variants(arch, "bfloat16", 192, ["latent"]))
    for tokens in (1, [20]):
        ops.attend_latent(*call(tokens, block_size=16).arguments())
    assert asked <= set(prebuilt_variants(arch, "bfloat16", 192, ["latent", "paged"]))


@pytest.fixture
def build_and_use(asked, monkeypatch, tmp_path):
    """Gives what `build --for` wants for the model in `tmp_path`, and what generating and serving then ask for."""

    def run(*flags, arch=HOPPER, is_served=True):
        pretend_arch(monkeypatch, arch)
        name, dtype = str(tmp_path), torch.bfloat16
        given = parser().parse_args(["build", "--for", name, *map(str, flags)])
        built = {variant for need in model_needs(given, None) for variant in need(arch)}
        assert not asked

        model = named_model.causal_model(name, dtype, given.weights, given.cache, keep_module_on_host=True)
        engine = inject(model, CPU, dtype)
        counts = {key: vars(given)[key] for key in ("num_assistant_tokens", "prompt_lookup_num_tokens")}
        drafting = {key: value for key, value in {"assistant_model": given.drafter, **counts}.items() if value}
        engine.generate(**left_padded([20], CPU), **drafting, max_new_tokens=4)
        if is_served:
            adapters = dict(each.split("=") for each in given.adapter or ())
            with Batcher(engine, cache_tokens=256, drafter=given.drafter, adapters=adapters, **counts) as batcher:
                batcher.generate([[1], [2] * 20], Sampling(max_new_tokens=4 if drafting else 2, presence_penalty=1))
        return built, set(asked)

    return run


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_build_for_a_family_has_just_what_it_generates_and_is_served_with(build_and_use, tmp_path, family):
    random_model(family).save_pretrained(tmp_path)
    built, used = build_and_use()
    assert built == used


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "gemma4"])
def test_a_build_for_a_vision_language_model_has_just_what_its_text_needs(build_and_use, tmp_path, kind):
    vision_language.random_model(kind).save_pretrained(tmp_path)
    built, used = build_and_use()
    assert built == used


@pytest.mark.parametrize(
    ("family", "options", "flags", "arch"),
    [
        ("gemma4_text", {"global_head_dim": 512}, "", HOPPER),
        ("gemma4_text", {"global_head_dim": 512}, "--prompt-lookup-num-tokens 8", AMPERE),
        ("llama", {}, "--weights int4 --cache fp8 --prompt-lookup-num-tokens 12", HOPPER),
        ("gpt2", {}, "--weights fp8", HOPPER),
        ("qwen3_moe", CUT_BLOCKS, "--weights int4", AMPERE),
        ("qwen3_next", {}, "--weights int8 --prompt-lookup-num-tokens 3", AMPERE),
        ("deepseek_v3", {}, "--weights fp8 --prompt-lookup-num-tokens 3", HOPPER),
    ],
    ids=str,
)
def test_a_build_for_a_model_follows_its_heads_and_flags(build_and_use, tmp_path, family, options, flags, arch):
    random_model(family, **options).save_pretrained(tmp_path)
    built, used = build_and_use(*flags.split(), arch=arch)
    assert used <= built
    assert {variant.kernel for variant in built - used} <= {"offer", "tree"}  # a lookup may find no draft
    assert any(variant.head_size == 512 for variant in built) == (family in ("gemma4_text", "deepseek_v3"))


@pytest.mark.parametrize(
    "save",
    [
        *(
            pytest.param(functools.partial(save_quantized, kind=kind), id=kind)
            for kind in ("fp8 blocks", "compressed int4 zeros", "awq", "gptq order", "gptq channel")
        ),
        pytest.param(functools.partial(save_experts, kind="compressed int4", **CUT_BLOCKS), id="int4 experts"),
        pytest.param(functools.partial(save_experts, kind="mxfp4", family="gpt_oss"), id="mxfp4"),
        pytest.param(save_calibrated, id="cache scales"),
    ],
)
def test_a_build_for_a_quantised_checkpoint_follows_its_config(build_and_use, tmp_path, save):
    save(tmp_path)
    built, used = build_and_use()
    assert used <= built <= used | {jit.Variant("mix", "bfloat16")}  # a config does not tell if any experts are plain


@pytest.mark.parametrize("kind", ["small", "eagle", "glide"])
def test_a_build_for_a_model_has_the_kernels_of_its_drafter_and_adapters(build_and_use, tmp_path, kind):
    model, drafter = random_model("llama"), tmp_path / "drafter"
    model.save_pretrained(tmp_path)
    if kind == "eagle":
        write_eagle(drafter, model)
    else:
        (random_glide() if kind == "glide" else random_model("llama", head_dim=32)).save_pretrained(drafter)
    adapter = f"own={saved(model, tmp_path / 'adapter')}"
    built, used = build_and_use("--drafter", drafter, "--num-assistant-tokens", 9, "--adapter", adapter)
    assert used <= built


def test_a_build_for_a_model_of_the_attention_tier_has_only_attention(build_and_use, tmp_path, capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model("stablelm", vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    built, used = build_and_use(is_served=False)
    assert built == used and "cannot be served" in capsys.readouterr().err
