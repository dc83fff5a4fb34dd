import copy
import math

import pytest
import torch

from ds_ops.cache import InferenceContext

LAYERS, BATCH, CAPACITY = 2, 2, 8


@pytest.fixture
def context():
    torch.manual_seed(0)
    context = InferenceContext()
    assert context.gen_workspace(LAYERS, 4, BATCH, 3, 32, 1, False, torch.float32, 0, CAPACITY, 1)
    return context


def noise(tokens, device, batch=BATCH):
    """New keys and values for every layer: [layers, 2, B, Hkv, S, D]."""
    return torch.randn(LAYERS, 2, batch, 2, tokens, 8, device=device)


def store(context, new, is_prompt, token_idx=None):
    """Takes `new` through every layer as DeepSpeed's callers do, and stacks what comes back."""
    if token_idx is not None:
        token_idx = torch.tensor([token_idx], device=new.device)
    returned = [context.update_cache(layer, token_idx, is_prompt, *pair) for layer, pair in enumerate(new)]
    context.advance_tokens()
    return torch.stack([torch.stack(pair) for pair in returned])


def whole_cache(context):
    return torch.stack([torch.stack(pair) for pair in context.get_kv_cache()])


def test_there_is_one_global_context_and_others_are_apart_from_it():
    assert InferenceContext.Instance() is InferenceContext.Instance()
    assert InferenceContext() is not InferenceContext.Instance()


def test_a_new_context_holds_nothing():
    context = InferenceContext()
    assert (context.workspace, context.get_kv_cache(), context.get_max_tokens_num()) == (None, None, None)
    assert (context.tokens, context.current_tokens()) == (0, 1)
    with pytest.raises(RuntimeError, match="allocate_workspace"):
        store(context, noise(1, "cpu"), True)


def test_update_cache_returns_all_the_tokens_so_far(context, device):
    parts = []
    for tokens in (3, 1, 4):
        parts.append(noise(tokens, device))
        assert torch.equal(store(context, parts[-1], is_prompt=len(parts) == 1), torch.cat(parts, 4))
    assert (context.tokens, context.current_tokens()) == (8, 9)
    assert context.get_max_tokens_num() == CAPACITY


def test_the_count_is_the_prompts_length_until_it_is_advanced(context, device):
    context.update_cache(0, None, True, *noise(5, device)[0])
    assert context.current_tokens() == 5
    context.advance_tokens()
    assert context.current_tokens() == 6


def test_reset_and_advance_set_the_count(context):
    context.reset_tokens(5)
    assert context.current_tokens() == 5
    context.advance_tokens()
    assert context.current_tokens() == 6
    context.reset_tokens()
    assert context.current_tokens() == 1
    with pytest.raises(ValueError, match=r"initial_tokens.*-2"):
        context.reset_tokens(-2)


def test_a_count_past_the_capacity_is_refused_and_changes_nothing(context):
    context.reset_tokens(CAPACITY + 1)  # what current_tokens() says of a full workspace
    with pytest.raises(ValueError, match=f"holds {CAPACITY} tokens.* at most {CAPACITY + 1}, and is {CAPACITY + 2}"):
        context.reset_tokens(CAPACITY + 2)
    assert context.tokens == CAPACITY


def test_a_lower_count_crops_the_sequences(context, device):
    prompt, more = noise(6, device), noise(1, device)
    store(context, prompt, True)
    context.reset_tokens(3)
    assert torch.equal(store(context, more, False), torch.cat([prompt[..., :2, :], more], 4))


def test_a_count_beyond_what_was_stored_is_refused(context, device):
    store(context, noise(3, device), True)
    context.advance_tokens()
    with pytest.raises(RuntimeError, match="layer 0 holds 3 tokens, and this call goes on from 4"):
        store(context, noise(1, device), False)


def test_with_token_idx_the_whole_cache_comes_back_with_zeros_past_the_prompt(context, device):
    store(context, noise(CAPACITY, device), True)
    prompt, more = noise(5, device), noise(2, device)
    prompt[..., 3:, :] = math.nan
    expected = torch.zeros_like(noise(CAPACITY, device))
    expected[..., :3, :] = prompt[..., :3, :]
    assert torch.equal(store(context, prompt, True, token_idx=3), expected)
    assert context.current_tokens() == 4
    expected[..., 3:5, :] = more
    assert torch.equal(store(context, more, False, token_idx=5), expected)
    assert context.current_tokens() == 6


@pytest.mark.parametrize("token_idx", [-4, 0, 1, CAPACITY + 1])
def test_a_token_idx_out_of_range_writes_nothing(context, device, token_idx):
    store(context, noise(CAPACITY, device), True)
    before, more = whole_cache(context), noise(2, device)
    if more.is_cuda:
        store(context, more, False, token_idx)
    else:
        with pytest.raises((ValueError, RuntimeError), match=f"token_idx.* {token_idx}"):
            store(context, more, False, token_idx)
    assert torch.equal(whole_cache(context), before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda k, v: (k[0], v[0]), r"bat_0213_key.*\[2, 1, 8\]"),
        (lambda k, v: (k, v[:1]), r"bat_0213_value.*\[2, 2, 1, 8\].*\[1, 2, 1, 8\]"),
        (lambda k, v: (k, v.half()), "bat_0213_value.*float32.*float16"),
        (lambda k, v: (k.half(), v.half()), "float32.*float16"),
        (lambda k, v: (k[:, :1], v[:, :1]), "2 KV heads.*1 KV heads"),
    ],
)
@pytest.mark.parametrize("is_prompt", [True, False])
def test_bad_keys_and_values_change_nothing(context, device, spoil, message, is_prompt):
    store(context, noise(3, device), True)
    before = whole_cache(context)
    with pytest.raises((TypeError, ValueError), match=message):
        context.update_cache(0, None, is_prompt, *spoil(*noise(1, device)[0]))
    assert torch.equal(whole_cache(context), before)
    assert context.current_tokens() == 4


def test_the_cache_keeps_no_autograd_history(context):
    assert not store(context, noise(3, "cpu").requires_grad_(), True).requires_grad


def test_get_kv_cache_gives_no_slots_for_a_layer_not_yet_used(context, device):
    assert context.get_kv_cache() is None
    context.update_cache(1, None, True, *noise(3, device)[1])
    assert [(k.shape[2], v.shape[2]) for k, v in context.get_kv_cache()] == [(0, 0), (CAPACITY, CAPACITY)]


def test_a_deep_copy_goes_on_alone_also_outside_inference_mode(context, device):
    prompt, mine, theirs = noise(3, device), noise(1, device), noise(2, device)
    with torch.inference_mode():
        store(context, prompt, True, token_idx=3)
        twin = copy.deepcopy(context)
    store(context, mine, False, token_idx=4)
    store(twin, theirs, False, token_idx=5)
    assert (context.tokens, twin.tokens) == (4, 5)
    assert torch.equal(whole_cache(context)[..., :4, :], torch.cat([prompt, mine], 4))
    assert torch.equal(whole_cache(twin)[..., :5, :], torch.cat([prompt, theirs], 4))


def test_get_rotary_keeps_float32_frequencies_for_each_setting(context, device):
    for rotary_dim, theta in ((8, 10000), (8, 5e5), (4, 10000)):
        rotary = context.get_rotary(rotary_dim, theta, device)
        expected = torch.tensor([theta ** (-2 * i / rotary_dim) for i in range(rotary_dim // 2)], device=device)
        torch.testing.assert_close(rotary.inv_freq, expected, rtol=2**-23, atol=0)
        assert context.get_rotary(rotary_dim, theta, device) is rotary
