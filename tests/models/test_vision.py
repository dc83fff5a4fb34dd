"""`VisionAttention` against the layer written out from its definition."""

from collections import Counter
from itertools import accumulate

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ds_ops import VisionAttention, ops
from ds_ops.ops import kernels
from tests import oracle

EMBED, HEADS, SIZE = 48, 3, 64
both_layouts = pytest.mark.parametrize("parallel", [True, False], ids=["q-k-v", "by head"])


def layer_of(device, parallel=True, dtype=torch.float32, **options):
    torch.manual_seed(0)
    layer = VisionAttention(EMBED, HEADS, HEADS * SIZE, parallel, **options)
    layer.qkv_proj.weight.data *= 4  # so that attention is far from uniform
    return layer.to(device, dtype).eval()


def bounds_of(lengths, device="cpu", dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], device=device, dtype=dtype)


def turned(x, angles, interleaved):
    pairs = torch.arange(angles.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    angles = angles.to(x.device).reshape(-1, x.shape[1], 1, len(pairs)).double()
    cos, sin, result = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.clone()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., second] * cos + x[..., first] * sin
    return result


def written_out(layer, x, *, images=None, angles=None, mask=None):
    """In x's dtype. `images` are the lengths into which the B x S tokens are cut."""
    qkv_weight, qkv_bias, weight, bias = (parameter.to(x.dtype) for parameter in layer.parameters())
    batch, tokens, _ = x.shape
    qkv = F.linear(x, qkv_weight, qkv_bias)
    if layer.use_qkv_parallel:
        q, k, v = (each.view(batch, tokens, HEADS, SIZE) for each in qkv.chunk(3, 2))
    else:
        q, k, v = qkv.view(batch, tokens, HEADS, 3 * SIZE).chunk(3, 3)
    if angles is not None:
        q, k = (turned(each, angles, layer.rotary_interleaved) for each in (q, k))
    if images is not None:
        image = torch.arange(len(images)).repeat_interleave(torch.tensor(images)).to(x.device)
        q, k, v = (each.reshape(1, -1, HEADS, SIZE) for each in (q, k, v))
        mask = (image[:, None] == image)[None, None]
    return F.linear(oracle.attention(q, k, v, mask=mask).reshape(batch, tokens, -1), weight, bias)


@torch.no_grad()
def check(layer, x, arguments, **meaning):
    before = Counter(kernels.launches)
    output = layer(x, *arguments)
    assert x.is_cpu or any(name.startswith(("prefill", "decode")) for name in kernels.launches - before)
    if x.dtype is torch.float32:
        torch.testing.assert_close(output.double(), written_out(layer, x.double(), **meaning), rtol=1e-4, atol=1e-4)
    else:
        oracle.assert_accurate(output, lambda dtype: written_out(layer, x.to(dtype), **meaning))


@both_layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [(70,), (140,), (2, 70)], ids=str)
@pytest.mark.parametrize(("pairs", "interleaved"), [(32, False), (10, False), (16, True)])
def test_packed_images_with_rotary(device, parallel, dtype, rows, pairs, interleaved):
    layer, images = layer_of(device, parallel, dtype, rotary_interleaved=interleaved), [1, 40, 0, 64, 35]
    x, angles = torch.randn(2, 70, EMBED).to(device, dtype), 100 * torch.rand(*rows, pairs).to(device)
    check(layer, x, (bounds_of(images, device), angles), images=images, angles=angles)


@pytest.mark.parametrize("options", [{}, {"use_context_forward": False, "flatten_batch": True}], ids=str)
def test_bounds_may_be_int64_on_the_host(device, options):
    x = torch.randn(1, 50, EMBED).to(device)
    check(layer_of(device, **options), x, (bounds_of([20, 30], dtype=torch.int64),), images=[20, 30])


@both_layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_padded_batch_a_dense_mask_and_neither(device, parallel, dtype):
    layer = layer_of(device, parallel, dtype, use_context_forward=False)
    x, lengths = torch.randn(3, 40, EMBED).to(device, dtype), [40, 7, 0]
    padding = (torch.arange(40) < torch.tensor(lengths)[:, None])[:, None, None].to(device)
    check(layer, x, (bounds_of(lengths),), mask=padding)
    dense = torch.randn(3, 1, 40, 40).masked_fill(torch.rand(3, 1, 40, 40) < 0.3, -torch.inf).to(device)
    check(layer, x, (bounds_of(lengths), None, dense), mask=dense)
    check(layer, x, ())


@torch.no_grad()
def test_nan_in_the_padding_reaches_no_valid_token(device):
    layer, x = layer_of(device, use_context_forward=False), torch.randn(2, 40, EMBED).to(device)
    x[1, 7:] = torch.nan
    torch.testing.assert_close(layer(x, bounds_of([40, 7]))[1, :7], layer(x[1:, :7])[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("batch", "tokens", "lengths"), [(0, 5, []), (1, 0, [0]), (1, 0, [])])
def test_an_empty_batch_gives_an_empty_result(device, batch, tokens, lengths):
    x = torch.zeros(batch, tokens, EMBED, device=device)
    assert layer_of(device)(x, bounds_of(lengths), torch.zeros(tokens, 8)).shape == x.shape


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("where", ["cpu", "cuda"])
@torch.no_grad()
def test_packed_images_build_no_mask_and_never_wait_for_the_gpu(where):
    layer, tokens = layer_of("cuda", dtype=torch.bfloat16), 32768
    x, angles = torch.randn(1, tokens, EMBED).to("cuda", torch.bfloat16), torch.rand(tokens, 32, device="cuda")
    bounds = bounds_of([512] * 64, where, torch.int64)
    layer(x, bounds, angles)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x, bounds, angles)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - held < tokens * tokens / 8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("last", [-5, 19, 10**6, 2**32 + 40])
@torch.no_grad()
def test_a_bad_bound_on_the_gpu_gives_nan_and_spares_the_other_images(packs, last):
    layer = layer_of("cuda", dtype=torch.bfloat16, use_context_forward=packs)
    x = torch.randn(2, 20, EMBED).to("cuda", torch.bfloat16)
    output = layer(x, torch.tensor([0, 20, last], device="cuda"))
    assert output[1].isnan().all()
    if last >= 20 or not packs:  # a bound that falls lays two claims on the tokens before it
        assert torch.equal(output[0], layer(x, bounds_of([20, 20]))[0])


@pytest.mark.parametrize(
    ("packs", "arguments", "error", "message"),
    [
        (True, {"cu_seqlens": torch.tensor([0, 9, 5, 20])}, ValueError, "cu_seqlens falls from 9 to 5"),
        (True, {"cu_seqlens": torch.tensor([1, 20])}, ValueError, "cu_seqlens must start at 0"),
        (True, {"cu_seqlens": torch.tensor([0, 10])}, ValueError, "must end at the total of 20 tokens, not 10"),
        (True, {"cu_seqlens": torch.tensor([0, 2**32 + 20])}, ValueError, "must end at the total of 20 tokens"),
        (True, {"cu_seqlens": torch.tensor([0.0, 20.0])}, TypeError, "cu_seqlens must be torch.int32"),
        (True, {"cu_seqlens": [0, 20]}, TypeError, "cu_seqlens must be a tensor"),
        (False, {"cu_seqlens": torch.tensor([0, 20])}, ValueError, "a padded batch of 2 needs 3"),
        (False, {"cu_seqlens": torch.tensor([0, 11, 20])}, ValueError, "a row 11 tokens, and x has 10"),
        (True, {"rotary_pos_emb": torch.zeros(7, 8)}, ValueError, r"rotary_pos_emb is \[7, 8\]"),
        (True, {"rotary_pos_emb": torch.zeros(10, 33)}, ValueError, "R from 2 to 64"),
        (True, {"attention_mask": torch.zeros(2, 1, 10, 9)}, ValueError, "mask covers 9 keys"),
        (True, {"attention_mask": torch.ones(2, 10)}, ValueError, "attention_mask must have 4 dimensions"),
        (True, {"x": torch.zeros(2, 10, 5)}, ValueError, "embed_dim=48"),
    ],
)
def test_a_bad_call_is_refused(packs, arguments, error, message):
    with pytest.raises(error, match=message):
        layer_of("cpu", use_context_forward=packs)(**{"x": torch.zeros(2, 10, EMBED)} | arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant_config": {}}, "does not quantise"),
        ({"num_heads": 5}, "a multiple of num_heads"),
        ({"dropout": 2}, "0 to 1"),
    ],
)
def test_a_bad_layer_is_refused_by_its_prefix(options, message):
    with pytest.raises(ValueError, match=f"tower.3 .*{message}"):
        VisionAttention(
            **{"embed_dim": 8, "num_heads": 2, "projection_size": 16} | options, use_qkv_parallel=True, prefix="tower.3"
        )


@pytest.mark.parametrize("packs", [True, False])
def test_training_has_gradients_and_dropout_acts_there_alone(device, packs, caplog):
    layer, x = layer_of(device, use_context_forward=packs), torch.randn(2, 10, EMBED).to(device)
    arguments = bounds_of([7, 13] if packs else [10, 4]), torch.rand(10, 16)
    inferred = layer(x, *arguments).detach()
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):  # which keep no S x S scores
        trained = layer.train()(x, *arguments)
    torch.testing.assert_close(trained, inferred, rtol=1e-4, atol=1e-4)
    trained.sum().backward()
    assert layer.qkv_proj.weight.grad.any() and "because it is training" in caplog.text
    layer.dropout = 0.5
    assert not torch.allclose(layer(x, *arguments), inferred, atol=1e-2)
    assert torch.equal(layer.eval()(x, *arguments), inferred)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float64], ids=str)
def test_training_takes_the_masks_that_inference_does(dtype):
    layer, x, keep = layer_of("cpu").train(), torch.randn(1, 6, EMBED), torch.ones(1, 1, 6, 6).tril()
    mask = keep.log().to(dtype) if dtype.is_floating_point else keep.to(dtype)
    expected = written_out(layer, x.double(), mask=keep.bool())
    torch.testing.assert_close(layer(x, attention_mask=mask).double(), expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_the_rotary_op_compiles_and_takes_any_strides(device):
    x, angles = torch.randn(2, 5, 3, 65).to(device)[..., 1:], torch.rand(1, 5, 24).to(device)[..., ::2]
    compiled = torch.compile(ops.rotate, fullgraph=True, backend="aot_eager")
    for rotate in (ops.rotate, compiled):
        torch.testing.assert_close(rotate(x, angles).double(), turned(x.double(), angles, False), rtol=1e-5, atol=1e-5)
