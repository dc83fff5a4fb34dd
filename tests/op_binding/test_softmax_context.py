import logging
import math

import pytest
import torch

from ds_ops import SoftmaxContextOp
from ds_ops.op_binding import arguments
from tests.op_binding.rig import Rig, on_the_kernels

PROMPT = 20  # long enough for a prefill kernel


def converse(rig, arguments_for=lambda tokens, keys: {}):
    """A prompt, a single token and several tokens, on fewer rows than the workspace has."""
    rig.prompt(3, PROMPT, **arguments_for(PROMPT, PROMPT))
    for tokens in (1, 3):
        rig.append(tokens, **arguments_for(tokens, rig.tokens + tokens))


def random_keep(device, *shape):
    return (torch.rand(shape) < 0.7).to(device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_each_dtype_matches_float64(device, dtype):
    converse(Rig(device, dtype=dtype, rotary_dim=64))


@pytest.mark.parametrize(("heads", "num_kv"), [(4, -1), (4, 0), (4, 4), (4, 1), (10, 2)])
def test_query_heads_share_num_kv_heads(device, heads, num_kv):
    converse(Rig(device, heads=heads, num_kv=num_kv))


@pytest.mark.parametrize(
    "settings",
    [
        {"triangular_masking": False},
        {"local_attention": True, "window_size": 1},
        {"local_attention": True, "window_size": 5},
        {"local_attention": True, "window_size": 5, "triangular_masking": False},
        {"local_attention": False, "window_size": 2},
        {"rotary_dim": 64, "rotate_half": True, "rotate_every_two": False},
        {"rotary_dim": 16, "rotate_half": True, "rotate_every_two": True},
        {"rotary_dim": 24, "rope_theta": 500.0},
    ],
    ids=str,
)
def test_the_configs_settings_are_honoured(device, settings):
    converse(Rig(device, **settings))


def test_rotary_with_no_pairing_rotates_nothing_and_says_so_once(device, caplog):
    arguments._warn_of_unpaired_rotary.cache_clear()
    with caplog.at_level(logging.WARNING, "ds_ops"):
        converse(Rig(device, rotary_dim=16, rotate_every_two=False))
    assert caplog.text.count("nothing is rotated") == 1


@pytest.mark.parametrize("norm_factor", [0.2, -0.5])
def test_scores_are_scaled_by_the_square_of_norm_factor(device, norm_factor):
    converse(Rig(device), lambda tokens, keys: {"norm_factor": norm_factor})


@pytest.mark.parametrize(("rows", "dtype"), [(3, torch.int64), (1, torch.int64), (3, torch.int32)])
def test_position_ids_replace_the_places_in_the_cache(device, rows, dtype):
    def far_positions(tokens, keys):
        return {"position_ids": torch.randint(9000, (rows, tokens)).to(device, dtype)}

    converse(Rig(device, rotary_dim=64, rotate_half=True), far_positions)


@pytest.mark.parametrize("form", ["bool", "integers", "minus infinity", "lowest finite"])
@pytest.mark.parametrize("layout", ["B,T", "1,T", "B,1,1,T", "B,1,S,T", "B,H,S,T"])
def test_every_mask_form_gives_one_result(device, form, layout):
    rig = Rig(device)

    def masked(tokens, keys):
        sizes = {"B": 3, "H": rig.heads, "S": tokens, "T": keys, "1": 1}
        keep = random_keep(device, *(sizes[letter] for letter in layout.split(",")))
        zeros = torch.zeros_like(keep, dtype=rig.dtype)
        mask = {
            "bool": keep,
            "integers": keep.long(),
            "minus infinity": zeros.masked_fill(~keep, -math.inf),
            "lowest finite": zeros.masked_fill(~keep, torch.finfo(rig.dtype).min),
        }[form]
        return {"attn_mask": mask, "rules": {"mask": keep if keep.dim() == 4 else keep[:, None, None]}}

    converse(rig, masked)


def test_a_float_mask_is_added_to_the_scaled_scores(device):
    rig = Rig(device)

    def biased(tokens, keys):
        mask = rig.noise(3, 1, tokens, keys)
        return {"attn_mask": mask, "rules": {"mask": mask}}

    converse(rig, biased)


@pytest.mark.parametrize("length", [1, 7])
def test_keys_past_a_short_masks_end_are_hidden(device, length):
    rig = Rig(device)

    def short(tokens, keys):
        keep = torch.arange(keys, device=device).view(1, 1, 1, keys) < length
        return {"attn_mask": torch.zeros(3, length, dtype=rig.dtype, device=device), "rules": {"mask": keep}}

    converse(rig, short)


def test_one_dimensional_tensors_on_any_device_mean_no_mask_and_no_alibi(device):
    converse(Rig(device), lambda tokens, keys: {"attn_mask": torch.zeros(1), "alibi": torch.full((1,), math.nan)})


def test_no_masking_overrides_the_mask(device):
    hide_all = torch.zeros(3, 2, dtype=torch.bool, device=device)
    converse(Rig(device), lambda tokens, keys: {"attn_mask": hide_all, "no_masking": True})


@pytest.mark.parametrize("with_mask", [False, True])
def test_alibi_is_added_to_the_scaled_scores(device, with_mask):
    rig = Rig(device)

    def biased(tokens, keys):
        bias = rig.noise(3, rig.heads, 1, keys)
        keep = random_keep(device, 3, 1, 1, keys) if with_mask else None
        return {"alibi": bias.flatten(0, 1), "attn_mask": keep, "rules": {"key_bias": bias, "mask": keep}}

    converse(rig, biased)


def test_a_deep_layer_gives_alibi_no_scale_of_its_own(device):
    rig = Rig(device)
    rig.workspace.allocate_workspace(256, 4, 1, 4, 6)
    qkv, alibi = rig.qkv(1, 3), rig.noise(4, 1, 3)
    first, last = (rig.call(qkv, alibi=alibi, layer_id=layer, num_layers=6, is_prompt=True)[0] for layer in (0, 5))
    assert torch.equal(first, last)


@pytest.mark.parametrize(
    ("rank", "world_size", "mp_size", "parts", "part"),
    [(None, None, 2, 2, 0), (2, 3, 1, 3, 2), (1, 2, 2, 2, 1), (3, 4, 2, 2, 1), (1, 2, 2, 1, 0)],
)
def test_alibi_for_every_rank_is_cut_to_this_ranks_rows(device, monkeypatch, rank, world_size, mp_size, parts, part):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: rank is not None)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: world_size)
    rig = Rig(device, mp_size=mp_size)
    bias = rig.noise(parts, 3, rig.heads, 1, 4)
    rig.prompt(3, 4, alibi=bias.flatten(0, 2), rules={"key_bias": bias[part]})


def test_a_prompt_of_one_token_starts_new_sequences(device):
    rig = Rig(device, rotary_dim=64)
    rig.prompt(2, 6)
    rig.prompt(4, 1)
    rig.append()


def test_a_long_append_is_not_taken_for_a_prompt(device):
    rig = Rig(device, rotary_dim=64)
    rig.prompt(2, 3)
    rig.append(PROMPT)


def test_appending_to_an_empty_cache_starts_at_the_first_slot(device):
    """DeepSpeed's layers guess the phase from S, so this is how they pass a prompt of one token."""
    rig = Rig(device, rotary_dim=64)
    rig.append(rows=2)
    rig.append(2)
    rig.workspace.reset_cache()
    rig.remember(None)
    rig.append(rows=3)


def test_the_count_advances_only_after_the_last_layer(device):
    rig, counts = Rig(device), []
    rig.prompt(2, 5)
    rig.append(3, between=lambda: counts.append(rig.context.current_tokens()))
    assert [*counts, rig.context.current_tokens()] == [6, 9]


def test_the_workspace_can_be_filled_to_its_last_slot(device):
    rig = Rig(device, capacity=PROMPT + 4)
    converse(rig)
    rig.prompt(rig.batch, rig.capacity)


@pytest.mark.parametrize("layout", ["tokens first", "channels first", "offset", "every other channel"])
def test_any_strides_give_the_same_result_and_the_input_is_left_alone(device, layout):
    rig = Rig(device, rotary_dim=64)
    qkv = rig.qkv(2, 4)
    strided = {
        "tokens first": lambda: qkv.transpose(0, 1).contiguous().transpose(0, 1),
        "channels first": lambda: qkv.mT.contiguous().mT,
        "offset": lambda: torch.cat([qkv[..., :1], qkv], 2)[..., 1:],
        "every other channel": lambda: qkv.repeat_interleave(2, 2)[..., ::2],
    }[layout]()
    rig.check(0, qkv, rig.call(strided, is_prompt=True), None, {"is_prompt": True})
    assert torch.equal(strided, qkv)


def test_calls_may_alternate_between_inference_mode_and_autograd(device):
    rig = Rig(device, rotary_dim=64)
    with torch.inference_mode():
        rig.prompt(2, 4)
    rig.append()
    _, keys, values = rig.call(rig.qkv(2, 1).requires_grad_())
    assert not (keys.requires_grad or values.requires_grad)
    with torch.inference_mode():
        rig.append(2)


def test_two_contexts_do_not_meet(device):
    first, second = Rig(device), Rig(device, num_kv=1)
    first.prompt(2, 7)
    second.prompt(3, 2)
    first.append()
    second.append()


@pytest.mark.parametrize(
    ("dtype", "suffix"),
    [(torch.float16, "fp16"), (torch.int8, "fp16"), (torch.bfloat16, "bf16"), (torch.float32, "fp32")],
)
def test_softmax_context_func_follows_the_dtype_where_there_are_kernels(device, dtype, suffix):
    op = Rig(device, dtype=dtype).op
    name = f"softmax_context_{suffix if device.type == 'cuda' else 'fallback'}"
    assert op.softmax_context_func == getattr(op, name)
    assert op.softmax_context_func.__name__ == name


def test_an_int8_config_computes_in_float16(device):
    rig = Rig(device, dtype=torch.int8)
    rig.dtype = torch.float16
    converse(rig)


@pytest.mark.parametrize("name", ["softmax_context_bf16", "softmax_context_fallback"])
def test_the_nineteen_arguments_come_before_the_config_and_only_the_fallback_avoids_the_kernels(device, name):
    rig = Rig(device, dtype=torch.bfloat16, rotary_dim=32, rope_theta=99, local_attention=True, window_size=3)
    plain_op = SoftmaxContextOp(Rig(device, dtype=torch.bfloat16).config, context=rig.context)
    qkv = rig.qkv(2, 6)
    with on_the_kernels(device.type == "cuda" and name != "softmax_context_fallback"):
        returned = getattr(plain_op, name)(
            qkv, None, 32, False, True, 4, 2, 64**-0.25, True, True, 3, True, 1, 2, None, 99, True, None, None
        )
    rig.check(1, qkv, returned, None, {"is_prompt": True})


def test_the_static_helpers_split_and_merge_heads():
    packed, bias = torch.randn(2, 5, 3 * 4 * 8), torch.randn(3 * 4 * 8)
    parts = SoftmaxContextOp.bias_add_transform_0213(packed, bias, 4, 3, perform_bias=True)
    merged = [SoftmaxContextOp.transform4d_0213(part.reshape(2, 4, 5 * 8), 5) for part in parts]
    assert [part.shape for part in parts] == [(2, 4, 5, 8)] * 3
    assert torch.equal(torch.cat(merged, 2).flatten(2), packed + bias)


def test_repeat_kv_repeats_each_head_and_returns_a_single_head_as_it_is():
    heads = torch.randn(2, 3, 5, 8)
    assert torch.equal(SoftmaxContextOp.repeat_kv(heads, 2), heads[:, [0, 0, 1, 1, 2, 2]])
    single = heads[:, :1]
    assert SoftmaxContextOp.repeat_kv(single, 4) is single
