"""DeepSpeed's whole inference layers under `install(ops=True)`, against float64."""

import copy
import itertools

import pytest
import torch
from deepspeed.ops.transformer.inference import DeepSpeedTransformerInference
from deepspeed.ops.transformer.inference.ds_attention import DeepSpeedSelfAttention
from deepspeed.ops.transformer.inference.ds_mlp import DeepSpeedMLP
from deepspeed.utils.types import ActivationFuncType, NormType

import ds_ops
from ds_ops.ops import kernels
from tests.op_binding.deepspeed_layers import HEAD_SIZE, HEADS, LAYERS, WIDTH, Stack
from tests.op_binding.rig import usual_dtype

pytestmark = pytest.mark.usefixtures("ops_installed")

PROMPT, STEPS = 19, 3
RMS = {"norm_type": NormType.RMSNorm}
LLAMA = RMS | {
    "mlp_act_func_type": ActivationFuncType.GATED_SILU,
    "rotary_dim": HEAD_SIZE,
    "rotate_half": True,
    "without": ("attn_qkvb", "attn_ob", "inter_b", "output_b"),
}
POST_NORM = {"pre_layer_norm": False, "mlp_act_func_type": ActivationFuncType.ReLU}
JOINED = {"set_empty_params": True, "transposed_mode": True, "mlp_act_func_type": ActivationFuncType.GATED_SILU}
KINDS = {
    "gpt2": {},
    "no attention bias": {"without": ("attn_qkvb", "attn_ob")},
    "no bias": {"without": LLAMA["without"]},
    "gpt-neo": {"local_attention": True, "window_size": 4},
    "gpt-j": {"mlp_after_attn": False, "rotary_dim": 32, "without": ("attn_qkvb", "attn_ob", "attn_nw", "attn_nb")},
    "gpt-neox": {"mlp_after_attn": False, "rotary_dim": 16, "rotate_half": True},
    "post-norm": POST_NORM,
    "post-norm without biases": POST_NORM | {"without": LLAMA["without"]},
    "post-norm with rms norms": LLAMA | {"pre_layer_norm": False},
    "beside attention with rms norms": LLAMA | {"mlp_after_attn": False},
    "gated on attention's norm": {
        "mlp_after_attn": False,
        "mlp_act_func_type": ActivationFuncType.GATED_SILU,
        "without": ("attn_nw", "attn_nb"),
    },
    "relu on attention's norm": {"mlp_act_func_type": ActivationFuncType.ReLU, "without": ("attn_nw", "attn_nb")},
    "gated after a layer norm": {"mlp_act_func_type": ActivationFuncType.GATED_GELU},
    "llama": LLAMA,
    "grouped heads": LLAMA | {"num_kv": 2, "rope_theta": 500000.0},
    "internlm": LLAMA | {"without": ("inter_b", "output_b")},
    "plain after an rms norm": RMS | {"without": ("inter_b",)},
    "bloom": {"bigscience_bloom": True},
}


def generate(stack, x, sizes=(PROMPT, *[1] * STEPS), keep=None, alibi=None):
    """Passes x in pieces of these sizes."""
    outputs = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        mask, terms = (None if term is None else term[..., :stop].contiguous() for term in (keep, alibi))
        outputs.append(stack(x[:, start:stop], attention_mask=mask, alibi=terms))
    return torch.cat(outputs, 1)


def alibi_for(stack, x):
    if not stack.config.bigscience_bloom:
        return None
    slopes = 2.0 ** -torch.arange(1, HEADS + 1).repeat(len(x))
    return (slopes[:, None, None] * torch.arange(x.shape[1])).to(x)


def check_generation(stack, **terms):
    x = stack.noise(2, PROMPT + STEPS, WIDTH)
    terms["alibi"] = alibi_for(stack, x)
    before = kernels.launches.copy()
    output = generate(stack, x, **terms)
    ran = kernels.launches - before
    stack.check(output, x, **terms)
    if stack.device.type == "cpu":
        assert not ran
        return
    # In a step in half precision, the projection's kernel computes the norm before it.
    assert ran["normalize"] >= LAYERS * (1 + STEPS if stack.dtype is torch.float32 else 1)
    if stack.config.bigscience_bloom:
        assert ran["softmax"] == LAYERS * (1 + STEPS)
    elif stack.dtype is torch.float32:
        assert ran["prefill_portable"] == LAYERS * (1 + STEPS)
    else:
        assert ran["decode"] == LAYERS * STEPS and ran["prefill_hopper"] + ran["prefill_portable"] == LAYERS
    assert ran["project"] == (0 if stack.dtype is torch.float32 else 4 * LAYERS * STEPS)


@pytest.mark.parametrize("transposed", [False, True], ids=["inputs first", "outputs first"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_and_its_steps_follow_the_layers_definition(device, kind, dtype, transposed):
    check_generation(Stack(device, dtype, transposed_mode=transposed, **KINDS[kind]))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_deepspeeds_default_dtype_works(device, kind):
    check_generation(Stack(device, torch.float16, **KINDS[kind]))


@pytest.mark.parametrize("kind", ["gpt2", "bloom"])
def test_a_mask_hides_its_keys(device, kind):
    keep = torch.ones(2, PROMPT + STEPS, dtype=torch.int64, device=device)
    keep[0, 1:9] = 0
    check_generation(Stack(device, usual_dtype(device), **KINDS[kind]), keep=keep)


@pytest.mark.parametrize("kind", ["gpt2", "no bias", "llama", "post-norm"])
def test_weights_that_a_layer_joins_at_each_call_are_read_as_joined(device, kind):
    stack = Stack(device, usual_dtype(device), **KINDS[kind] | JOINED)
    for buffer in (*DeepSpeedSelfAttention._qkv_buffers, *DeepSpeedMLP._inter_w_buffers):
        buffer.fill_(torch.nan)  # DeepSpeed leaves them as the allocator gave them
    check_generation(stack)


@pytest.mark.parametrize(("part", "name"), [("attention", "attn_qb"), ("mlp", "inter_up_b")])
def test_biases_that_are_joined_must_all_be_there_or_none(device, part, name):
    stack = Stack(device, usual_dtype(device), **JOINED)
    setattr(getattr(stack.layers[0], part), name, None)
    with pytest.raises(ValueError, match=f"{name} is None.*set it to zeros"):
        stack(stack.noise(2, PROMPT, WIDTH))


def test_a_post_norm_layer_is_refused_if_its_mlp_would_not_read_attention(device):
    with pytest.raises(ValueError, match="pre_layer_norm=False and mlp_after_attn=False"):
        Stack(device, usual_dtype(device), mlp_after_attn=False, **POST_NORM)
    assert DeepSpeedTransformerInference.layer_id == DeepSpeedSelfAttention.num_layers == 0
    stack = Stack(device, usual_dtype(device), without=("attn_nw", "attn_nb"), **POST_NORM)
    with pytest.raises(ValueError, match=r"post-norm layer needs mlp\.attn_nw"):
        stack(stack.noise(2, PROMPT, WIDTH))


@pytest.mark.parametrize("kind", KINDS)
def test_the_shares_of_two_ranks_add_up_to_the_layers_output(device, kind):
    stack = Stack(device, torch.float32, **KINDS[kind])
    x = stack.noise(2, PROMPT, WIDTH)
    terms = {"alibi": alibi_for(stack, x)}
    stack.check(stack.on_two_ranks(x, **terms), x, **terms)


def test_an_encoder_takes_batches_larger_than_its_first(device):
    stack = Stack(device, usual_dtype(device), pre_layer_norm=False, triangular_masking=False)
    for batch in (1, 5, 2):
        x = stack.noise(batch, PROMPT, WIDTH)
        stack.check(stack(x), x)


def test_a_prompt_of_one_token_may_have_a_larger_batch_too(device):
    stack = Stack(device, usual_dtype(device), **LLAMA)
    stack(stack.noise(1, PROMPT, WIDTH))
    x = stack.noise(3, 2, WIDTH)
    stack.check(stack(x[:2, :1], first_token=True), x[:2, :1])
    DeepSpeedTransformerInference.reset_cache()
    stack.check(generate(stack, x, [1, 1]), x)


@pytest.mark.parametrize(("tokens", "first_token"), [(2, False), (33, True)], ids=["goes on", "too long"])
def test_a_larger_batch_that_is_refused_leaves_the_sequences(device, tokens, first_token):
    stack = Stack(device, usual_dtype(device), **LLAMA)
    x = stack.noise(2, PROMPT + 1, WIDTH)
    prompt = stack(x[:, :PROMPT])
    with pytest.raises(RuntimeError, match="the KV workspace holds"):
        stack(stack.noise(3, tokens, WIDTH), first_token=first_token)
    stack.check(torch.cat([prompt, stack(x[:, PROMPT:])], 1), x)


@pytest.mark.parametrize("settings", [LLAMA, POST_NORM], ids=["pre-norm", "post-norm"])
def test_first_token_says_whether_a_call_is_a_prompt(device, settings):
    stack = Stack(device, usual_dtype(device), **settings)
    stack(stack.noise(2, PROMPT, WIDTH))
    x = stack.noise(2, 5, WIDTH)
    stack.check(torch.cat([stack(x[:, :1], first_token=True), stack(x[:, 1:], first_token=False)], 1), x)


def test_reset_cache_lets_one_token_begin_a_sequence(device):
    stack = Stack(device, usual_dtype(device), **LLAMA)
    stack(stack.noise(2, PROMPT, WIDTH))
    DeepSpeedTransformerInference.reset_cache()
    x = stack.noise(2, 4, WIDTH)
    stack.check(generate(stack, x, [1] * 4), x)


def test_position_ids_reach_the_rotary_embedding(device):
    stack = Stack(device, usual_dtype(device), **LLAMA)
    x, positions = stack.noise(2, PROMPT, WIDTH), torch.randint(500, (2, PROMPT), device=device)
    stack.check(stack(x, position_ids=positions), x, positions=positions)


def test_the_layers_keep_their_tokens_in_the_global_context_and_refuse_too_many(device):
    stack = Stack(device, usual_dtype(device), max_out_tokens=PROMPT + 1, **LLAMA)
    generate(stack, stack.noise(2, PROMPT + 1, WIDTH), (PROMPT, 1))
    with pytest.raises(RuntimeError, match="holds 20 tokens, and this call needs 21: raise max_out_tokens"):
        stack(stack.noise(2, 1, WIDTH))
    assert ds_ops.InferenceContext.Instance().tokens == PROMPT + 1


@pytest.mark.parametrize("kind", ["post-norm with rms norms", "internlm"])
def test_a_copy_of_the_layers_goes_on_with_the_sequences_even_after_uninstall(device, kind):
    stack = Stack(device, usual_dtype(device), **KINDS[kind])
    x = stack.noise(2, PROMPT + 1, WIDTH)
    prompt = stack(x[:, :PROMPT])
    ds_ops.uninstall()
    stack.check(torch.cat([prompt, copy.deepcopy(stack)(x[:, PROMPT:])], 1), x)
