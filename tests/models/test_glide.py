"""The GLIDE drafter against float64 arithmetic written from its definition, and the format of its checkpoints."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from ds_ops import GlideInput, GlideLlamaConfig, GlideLlamaForCausalLM
from ds_ops.models.compat import CACHE_NAME
from ds_ops.models.glide import describe_glimpse
from tests.models.twins import VOCABULARY, assert_same_logits, token_ids

FORMAT_1 = json.loads((Path(__file__).parent / "drafter_format_1.json").read_text())
FORMAT_2 = json.loads((Path(__file__).parent / "drafter_format_2.json").read_text())
LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
TARGET = {"large_hidden_size": 256, "large_num_attention_heads": 4}
PAGE = 16


def frequencies(channels, base=500.0):
    return base ** -(torch.arange(0, channels, 2, dtype=torch.float64) / channels)


def new_drafter(**options):
    torch.manual_seed(0)
    return GlideLlamaForCausalLM(GlideLlamaConfig(**LLAMA | TARGET | options)).eval()


def target_cache(lengths, kv_heads, device):
    """Each sequence's keys and values [2, Hkv, T, D], and the same on shuffled pages among NaN."""
    generator = torch.Generator().manual_seed(1)
    rows = [torch.randn(2, kv_heads, length, 64, generator=generator) for length in lengths]
    tables = torch.randperm(3 * len(lengths), generator=generator).view(-1, 3)
    pages = torch.full((2, tables.numel(), kv_heads, PAGE, 64), torch.nan)
    for row, table in zip(rows, tables, strict=True):
        for page, piece in zip(table, row.split(PAGE, 2), strict=False):
            pages[:, page, :, : piece.shape[2]] = piece
    return rows, GlideInput(tables.int().to(device), *pages.to(device), torch.tensor(lengths).int().to(device))


def rotated(x, positions, inv_freq, interleaved=False, scale=1.0):
    """x is [H, S, D]."""
    pairs, x = torch.arange(len(inv_freq)), x.clone()
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = torch.complex(x[..., first], x[..., second]) * scale * torch.exp(1j * positions[:, None] * inv_freq)
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def reference(weights, ids, cached, rotary, scale=1 / 8, shift=0, first_glimpse=0):
    """The logits of one sequence, of which the tokens from `first_glimpse` on attend to `cached`."""
    weights = {name: weight.double().cpu() for name, weight in weights.items()}
    positions = torch.arange(len(ids)) + shift

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"]

    def heads(x, name, size):
        return linear(x, name).view(len(ids), -1, size).transpose(0, 1)

    x = weights["model.embed_tokens.weight"][ids.cpu()]
    for layer in ("model.layers.0", "model.layers.1"):
        q, k, v = (heads(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{p}_proj", 32) for p in "qkv")
        scores = rotated(q, positions, frequencies(32)) @ rotated(k, positions, frequencies(32)).mT / 32**0.5
        context = scores.masked_fill(positions > positions[:, None], -torch.inf).softmax(2) @ v
        x = x + linear(context.transpose(0, 1).flatten(1), f"{layer}.self_attn.o_proj")

        k, v = cached.double().repeat_interleave(4 // cached.shape[1], 1)
        q = rotated(heads(x, f"{layer}.cross_attn.q_proj", 64), positions, *rotary)
        context = (q @ k.mT * scale).softmax(2) @ v
        context[:, :first_glimpse] = 0
        x = x + linear(context.transpose(0, 1).flatten(1), f"{layer}.cross_attn.o_proj")

        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(normed, f"{layer}.mlp.gate_proj"), linear(normed, f"{layer}.mlp.up_proj")
        x = x + linear(gate * gate.sigmoid() * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head").float()


@torch.no_grad()
def prompt_then_steps(drafter, ids, glide_input):
    logits, cache = [], None
    for piece in ids.split([ids.shape[1] - 2, 1, 1], 1):
        output = drafter(piece, glide_input=glide_input, use_cache=True, **{CACHE_NAME: cache})
        logits.append(output.logits)
        cache = output[CACHE_NAME]
    return torch.cat(logits, 1).cpu()


def assert_matches_reference(drafter, device, kv_heads, *how, **options):
    rows, glide_input = target_cache([37, 0, 16], kv_heads, device)
    ids = token_ids(3, 7, device)
    expected = [reference(drafter.state_dict(), *row, *how, **options) for row in zip(ids, rows, strict=True)]
    assert_same_logits(prompt_then_steps(drafter.to(device), ids, glide_input), torch.stack(expected))


@pytest.mark.parametrize(
    ("options", "kv_heads", "rotary", "scale"),
    [
        pytest.param({}, 4, (frequencies(64),), 1 / 8, id="defaults"),
        pytest.param({"large_rope_inv_freq": [], "large_attention_scale": 0.3}, 1, (frequencies(0),), 0.3, id="plain"),
        pytest.param(
            {"large_rope_inv_freq": frequencies(16, 90).tolist(), "large_hidden_size": 100, "large_head_dim": 64},
            2,
            (frequencies(16, 90),),
            1 / 8,
            id="partial",
        ),
    ],
)
def test_the_glimpse_attends_to_the_targets_pages(device, options, kv_heads, rotary, scale):
    assert_matches_reference(new_drafter(**options), device, kv_heads, rotary, scale)


def write_checkpoint(folder, config):
    """Without our code: the keys and shapes are those of format 1, which are also ColossalAI's."""
    torch.manual_seed(0)
    weights = {name: 0.1 * torch.randn(shape) + (len(shape) == 1) for name, shape in FORMAT_1["weights"].items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return weights


def test_a_stored_checkpoint_of_format_1_keeps_its_meaning_and_its_fields(device, tmp_path):
    weights = write_checkpoint(tmp_path, FORMAT_1["config"])
    drafter = AutoModelForCausalLM.from_pretrained(tmp_path)
    drafter.save_pretrained(tmp_path / "again")

    assert type(drafter) is GlideLlamaForCausalLM
    torch.testing.assert_close(load_file(tmp_path / "again" / "model.safetensors"), weights, rtol=0, atol=0)
    saved = json.loads((tmp_path / "again" / "config.json").read_text())
    assert saved | FORMAT_1["config"] == saved | {"transformers_version": "5.17.0"}
    assert_matches_reference(drafter, device, 2, (torch.tensor([1, 0.25, 0.0625]), True, 1.25), 0.2)


def test_a_config_is_read_from_a_file_of_any_name_with_its_format(tmp_path):
    with pytest.raises(FileNotFoundError):
        GlideLlamaConfig.from_json_file(tmp_path / "drafter.json")
    for stored in (FORMAT_1["config"], FORMAT_2["config"]):
        (tmp_path / "drafter.json").write_text(json.dumps(stored))
        assert GlideLlamaConfig.from_json_file(tmp_path / "drafter.json") == GlideLlamaConfig.from_dict(stored)


def write_format_2(folder, tokens=FORMAT_2["draft_vocabulary"]):
    torch.manual_seed(0)
    weights = {name: 0.1 * torch.randn(shape) + (len(shape) == 1) for name, shape in FORMAT_2["weights"].items()}
    weights["draft_vocabulary"] = torch.tensor(tokens)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(FORMAT_2["config"]))
    return weights


def test_a_stored_checkpoint_of_format_2_gives_its_rows_to_the_targets_tokens(device, tmp_path):
    weights, tokens = write_format_2(tmp_path), FORMAT_2["draft_vocabulary"]
    drafter = AutoModelForCausalLM.from_pretrained(tmp_path)
    drafter.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again" / "model.safetensors"), weights, rtol=0, atol=0)
    saved = json.loads((tmp_path / "again" / "config.json").read_text())
    assert saved | FORMAT_2["config"] == saved | {"transformers_version": "5.17.0"}

    (cached,), glide_input = target_cache([37], 2, device)
    ids = token_ids(1, 7, device)
    logits = prompt_then_steps(drafter.to(device), ids, glide_input)[0]
    assert_same_logits(
        logits[:, tokens], reference(weights, ids[0], cached, (torch.tensor([1, 0.25, 0.0625]), True, 1.25), 0.2)
    )
    assert logits.shape == (7, VOCABULARY) and logits.isneginf().sum() == 7 * (VOCABULARY - len(tokens))
    assert GlideLlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).draft_vocabulary.tolist() == tokens


@pytest.mark.parametrize("tokens", [[0, 2, 2, 40, 77, 96], [0, 2, 3, 40, 77, 97], [-1, 2, 3, 40, 77, 96]])
def test_a_stored_vocabulary_that_is_not_of_the_targets_tokens_is_refused(tmp_path, tokens):
    write_format_2(tmp_path, tokens)
    with pytest.raises(ValueError, match="6 rising int64 ids below 97"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_only_a_small_head_needs_format_2():
    whole, small = new_drafter(), new_drafter(draft_vocab_size=40)
    assert (whole.config.format_version, whole.draft_vocabulary) == (1, None)
    assert (small.config.format_version, small.draft_vocabulary.tolist()) == (2, list(range(40)))


def test_a_small_head_takes_labels_as_the_targets_tokens():
    drafter = new_drafter(draft_vocab_size=40)
    drafter.draft_vocabulary += 50
    ids = token_ids(2, 6, "cpu") % 40 + 50
    loss, logits, *_ = drafter(ids, labels=ids, return_dict=False)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits[:, :-1, 50:90].mT, ids[:, 1:] - 50))


def test_transformers_own_assisted_loop_takes_a_small_head(device):
    drafter, target = new_drafter(draft_vocab_size=40).to(device), LlamaForCausalLM(LlamaConfig(**LLAMA)).to(device)
    ids, options = token_ids(1, 5, device), {"max_new_tokens": 8, "do_sample": False}
    assert torch.equal(target.generate(ids, assistant_model=drafter, **options), target.generate(ids, **options))


@pytest.mark.parametrize("way", ["stored config", "new config", "saved again"])
def test_a_checkpoint_without_a_version_runs_as_in_colossalai(device, tmp_path, way):
    stored = {name: value for name, value in LLAMA.items() if name != "rope_parameters"}
    stored |= {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": None}
    write_checkpoint(tmp_path, stored if way == "new config" else stored | TARGET)
    options = {"config": GlideLlamaConfig(**LLAMA, **TARGET)} if way == "new config" else {}
    drafter = GlideLlamaForCausalLM.from_pretrained(tmp_path, **options)
    if way == "saved again":
        drafter.save_pretrained(tmp_path / "again")
        drafter = AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert_matches_reference(drafter, device, 4, (frequencies(64),), shift=5, first_glimpse=5)


def test_a_newer_format_is_refused_whatever_its_fields_hold(tmp_path):
    write_checkpoint(tmp_path, FORMAT_1["config"] | {"format_version": 3, "glimpse": "twice"})
    for load in (AutoModelForCausalLM.from_pretrained, GlideLlamaForCausalLM.from_pretrained):
        with pytest.raises(ValueError, match="format version 3, and this ds_ops reads up to 2"):
            load(tmp_path)


@torch.no_grad()
def test_without_a_glimpse_it_is_a_plain_llama(device):
    drafter, blind, llama = new_drafter(), new_drafter(glimpse=False), LlamaForCausalLM(LlamaConfig(**LLAMA))
    llama.load_state_dict({name: weight for name, weight in drafter.state_dict().items() if "cross" not in name})
    blind.load_state_dict(llama.state_dict())
    ids = token_ids(1, 6, device)
    expected = llama.to(device)(ids).logits

    assert torch.equal(drafter.to(device)(ids).logits, expected)
    assert torch.equal(blind.to(device)(ids, glide_input=target_cache([9], 4, device)[1]).logits, expected)
    assert describe_glimpse(blind.config) is None
    with pytest.warns(UserWarning, match="without its glimpse"):
        assert torch.equal(drafter(ids, glide_input=GlideInput(sequence_lengths=ids[:, 0])).logits, expected)


def test_a_cast_leaves_the_frequencies_exact(tmp_path):
    exact = new_drafter().model
    new_drafter().to(torch.bfloat16).save_pretrained(tmp_path)
    for drafter in (new_drafter().half(), GlideLlamaForCausalLM.from_pretrained(tmp_path).to(torch.bfloat16)):
        assert drafter.lm_head.weight.element_size() == 2
        assert torch.equal(drafter.model.rotary_emb.inv_freq, exact.rotary_emb.inv_freq)
        assert torch.equal(drafter.model.glimpse.rotary.inv_freq, exact.glimpse.rotary.inv_freq)


@pytest.mark.parametrize(
    ("options", "lengths", "message"),
    [
        ({"large_head_dim": 32}, [9], "head size of 32, and the cache has 64"),
        ({"large_num_key_value_heads": 2}, [9], "2 KV heads, and the cache has 4"),
        ({}, [9, 9], "each of the 1 sequences"),
    ],
)
def test_a_cache_that_does_not_fit_is_refused_before_the_drafters_own_grows(options, lengths, message):
    drafter, ids = new_drafter(**options), token_ids(1, 3, "cpu")
    cache = drafter(ids, use_cache=True)[CACHE_NAME]
    with pytest.raises(ValueError, match=message):
        drafter(ids, glide_input=target_cache(lengths, 4, "cpu")[1], **{CACHE_NAME: cache})
    assert cache.get_seq_length() == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"large_num_attention_heads": 0}, "at least 1"),
        ({"large_num_attention_heads": 3}, "no multiple"),
        ({"large_num_key_value_heads": 3}, "must divide"),
        ({"large_attention_scale": 0}, "positive"),
        ({"large_rope_inv_freq": [1.0] * 33}, "33 frequencies"),
        ({"format_version": 0}, "from 1"),
        ({"draft_vocab_size": 0}, "from 1 to vocab_size"),
        ({"draft_vocab_size": 9, "vocab_size": 8}, "vocab_size, 8, not 9"),
        ({"draft_vocab_size": 9, "tie_word_embeddings": True}, "tie_word_embeddings=False"),
        ({"draft_vocab_size": 9, "format_version": None}, "ColossalAI's format"),
    ],
)
def test_a_config_that_describes_no_drafter_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        GlideLlamaConfig(**TARGET | options)
