"""The registration with torch.library: opcheck, torch.compile, tracers and autograd."""

from unittest.mock import Mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import ds_ops
from ds_ops import ops
from ds_ops.ops import library
from ds_ops.options import Options
from tests.ops.harness import Target, frequencies, options_for, same_bits


@pytest.fixture
def tensors(device):
    torch.manual_seed(0)
    torch.compiler.reset()
    return Target(device, None)


def compiled(function, **settings):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **settings})


def finite_step(tensors, tokens, lengths):
    return [x.nan_to_num() for x in tensors.step(tokens, lengths)]


def test_attend_passes_opcheck(tensors):
    q, k, v = tensors.qkv(3, 20)
    options = options_for(q, causal=True, window=9, mask=tensors.keep(2, 1, 1, 20))
    transposed_q = q.transpose(1, 2).contiguous().transpose(1, 2)
    torch.library.opcheck(torch.ops.ds_ops.attend, (transposed_q, k, v, None, None, *library.fields_of(options)))
    bounds = tensors.ints([0, 1, 3]), tensors.ints([0, 8, 20])
    torch.library.opcheck(torch.ops.ds_ops.attend, (q[0], k[0], v[0], *bounds, *library.fields_of(options_for(q))))


@pytest.mark.parametrize("appends", [True, False])
def test_attend_cached_passes_opcheck(tensors, appends):
    q, *caches, k, v = finite_step(tensors, 3, [9, 4])
    new = (k, v) if appends else (None, None)
    options = library.fields_of(options_for(q, causal=True))
    arguments = q, *caches, *new, tensors.ints([9, 4]), False, *tensors.rotation(32)[:-1], *options
    torch.library.opcheck(torch.ops.ds_ops.attend_cached, arguments)


def test_softmax_passes_opcheck(tensors):
    torch.library.opcheck(
        torch.ops.ds_ops.softmax, (tensors.randn(2, 3, 9, 4).mT, False, *library.fields_of(Options(0.5, causal=True)))
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_compiles_into_one_graph(tensors, dynamic):
    def attend(q, k, v, mask, window):
        return ds_ops.attention(q, k, v, causal=True, window=window, mask=mask)

    fast = compiled(attend, dynamic=dynamic)
    for tokens, keys, window in ((3, 20, 9), (5, 31, 11), (40, 40, 2**40)):
        arguments = *tensors.qkv(tokens, keys), tensors.keep(2, keys).long(), window
        assert same_bits(fast(*arguments), attend(*arguments))


def test_packed_attention_compiles_into_one_graph(tensors):
    def attend(q, k, v, bounds, slopes):
        return ds_ops.attention(q, k, v, alibi_slopes=slopes, cu_seqlens_q=bounds, cu_seqlens_k=bounds)

    arguments = *(x[0] for x in tensors.qkv(30, 30)), tensors.ints([0, 7, 30]), tensors.slopes(4)
    assert same_bits(compiled(attend)(*arguments), attend(*arguments))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_steps_with_a_rotary_append_through_views_of_one_buffer(tensors, backend):
    def step(qkv, buffer, lengths, rotary):
        q, k, v = qkv.split([4, 2, 2], 2)
        caches = buffer[1, 0, :, :, :16], buffer[1, 1, :, :, :16]
        return ds_ops.attention_with_cache(q, *caches, k, v, cache_lengths=lengths, rotary=rotary)

    fast = compiled(step, backend=backend)
    buffer = tensors.randn(2, 2, 2, 2, 20, 64)
    eager_buffer = buffer.clone()
    rotary, eager_rotary = (ds_ops.Rotary(frequencies(32), interleaved=True, scale=1.1) for _ in range(2))
    for stored in range(3):
        qkv, lengths = tensors.randn(2, 1, 8, 64), tensors.ints([stored, stored + 5])
        assert same_bits(fast(qkv, buffer, lengths, rotary), step(qkv, eager_buffer, lengths, eager_rotary))
        assert same_bits(buffer, eager_buffer)


def test_a_rotary_may_be_made_inside_compiled_code(tensors):
    def step(q, k_cache, v_cache, k, v, lengths, inv_freq, positions):
        rotary = ds_ops.Rotary(inv_freq)
        return ds_ops.attention_with_cache(
            q, k_cache, v_cache, k, v, cache_lengths=lengths, rotary=rotary, position_ids=positions
        )

    arguments = *tensors.step(2, [9, 4]), tensors.ints([9, 4]), tensors.rotation(64).inv_freq, tensors.ints([[7, 3]])
    assert same_bits(compiled(step)(*arguments), step(*arguments))


def test_compiled_code_raises_the_errors_of_eager_code(tensors):
    q, k, v = tensors.qkv(3, 20, heads=5)
    with pytest.raises(ValueError, match=r"q has 5 heads.* 2 KV heads"):
        compiled(ds_ops.attention)(q, k, v)


def test_a_direct_call_of_a_registered_op_is_checked(tensors):
    q, k, v = tensors.qkv(3, 20)
    with pytest.raises(ValueError, match="v must have k's shape"):
        torch.ops.ds_ops.attend(q, k, v[:, :9], None, None, *library.fields_of(options_for(q)))


def test_a_tracer_sees_one_op(tensors):
    graph = make_fx(lambda q, k, v: ds_ops.attention(q, k, v))(*tensors.qkv(3, 20)).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [torch.ops.ds_ops.attend.default]


def test_fake_tensors_give_a_shape_and_leave_the_rotary_usable(tensors):
    real = *tensors.step(2, [9, 4]), tensors.ints([9, 4])
    rotary = ds_ops.Rotary(frequencies(64))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        *fakes, lengths = map(mode.from_tensor, real)
        assert ds_ops.attention_with_cache(*fakes, cache_lengths=lengths, rotary=rotary).shape == real[0].shape
    assert ds_ops.attention_with_cache(*real[:5], cache_lengths=real[5], rotary=rotary).isfinite().all()


def test_plain_eager_calls_skip_the_dispatcher(tensors, monkeypatch):
    for name in ("attend", "attend_cached", "softmax"):
        monkeypatch.setattr(library, name, Mock(side_effect=AssertionError("went through the dispatcher")))
    q, *caches, k, v = tensors.step(2, [9, 4])
    with torch.no_grad():
        q.requires_grad_()
        assert not ds_ops.attention(q, k, v).requires_grad
        assert not ds_ops.attention_with_cache(q, *caches, k, v, cache_lengths=tensors.ints([9, 4])).requires_grad
        assert not ops.softmax(q, Options(1.0)).requires_grad


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("needs_grad", ["q", "v", "alibi_slopes"])
def test_a_forward_may_record_gradients_and_the_backward_raises(tensors, wrap, needs_grad):
    q, k_cache, v_cache, k, v = tensors.step(2, [9, 4])
    shared = {"q": q, "k": k, "v": v, "alibi_slopes": tensors.slopes(4)}
    cached = {**shared, "k_cache": k_cache, "v_cache": v_cache, "cache_lengths": tensors.ints([9, 4])}
    shared[needs_grad].requires_grad_()
    for function, arguments in ((ds_ops.attention, shared), (ds_ops.attention_with_cache, cached)):
        context = wrap(function)(**arguments)
        with torch.no_grad():
            assert torch.equal(context, function(**arguments))
        with pytest.raises(RuntimeError, match="for inference, and has no backward"):
            context.sum().backward()
    assert not (k_cache.requires_grad or v_cache.requires_grad)
