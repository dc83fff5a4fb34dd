"""SoftmaxContextOp with a `token_idx`."""

import pytest
import torch

from tests.op_binding.rig import LAYERS, Rig, on_the_kernels

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("valid", "padding"), [(3, 4), (6, 0), (1, 23), (19, 5)])
def test_a_padded_prompt_and_its_sequel_see_only_the_valid_tokens(device, causal, valid, padding):
    rig = Rig(device, rotary_dim=64, triangular_masking=causal)
    rig.prompt(2, valid, padding=padding, token_idx=rig.index(valid))
    for tokens in (1, 1, 3):
        rig.append(tokens, token_idx=rig.index(rig.tokens + tokens))


def test_the_window_ends_at_token_idx(device):
    rig = Rig(device, local_attention=True, window_size=3)
    rig.prompt(2, 5, padding=3, token_idx=rig.index(5))
    rig.append(token_idx=rig.index(6))


@pytest.mark.parametrize("length", [4, 8, 40], ids=["short", "as long as the prompt", "as long as the cache"])
@pytest.mark.parametrize("additive", [False, True])
def test_one_mask_serves_the_prompt_and_every_step(device, length, additive):
    rig = Rig(device, triangular_masking=False)
    mask = rig.noise(2, 1, 1, length) if additive else rig.noise(2, 1, 1, length) > -0.5
    original = mask.clone()
    rig.prompt(2, 5, padding=3, token_idx=rig.index(5), attn_mask=mask, rules={"mask": mask})
    rig.append(token_idx=rig.index(6), attn_mask=mask, rules={"mask": mask})
    assert torch.equal(mask, original)


def test_one_alibi_serves_the_prompt_and_every_step(device):
    rig = Rig(device)
    bias = rig.noise(2, rig.heads, 1, rig.capacity)
    biased = {"alibi": bias.flatten(0, 1), "rules": {"key_bias": bias}}
    rig.prompt(2, 5, padding=3, token_idx=rig.index(5), **biased)
    rig.append(token_idx=rig.index(6), **biased)


@pytest.mark.parametrize(("shape", "dtype"), [((), torch.int64), ((1,), torch.int32), ((1, 1), torch.int64)])
def test_calls_with_and_without_token_idx_go_on_from_each_other(device, shape, dtype):
    rig = Rig(device, rotary_dim=64)
    rig.prompt(2, 4)
    token_idx = torch.full(shape, 5, dtype=dtype, device=device)
    rig.append(token_idx=token_idx)
    token_idx += 7
    rig.append(2)


def test_a_lower_token_idx_writes_over_later_tokens(device):
    rig = Rig(device, rotary_dim=64)
    rig.prompt(2, 7)
    rig.histories = [type(history)(*(x[:, :2] for x in history)) for history in rig.histories]
    rig.append(token_idx=rig.index(3))


@pytest.mark.parametrize(("is_prompt", "count"), [(False, 41), (False, 1), (False, -3), (True, 0), (True, 3)])
def test_a_token_idx_out_of_range_writes_nothing(device, is_prompt, count):
    rig = Rig(device)
    rig.prompt(2, 4)
    arguments = {"is_prompt": is_prompt, "token_idx": rig.index(count)}
    if device.type == "cuda":
        with rig.cache_unchanged():
            assert rig.call(rig.qkv(2, 2), **arguments)[0].isnan().all()
        rig.prompt(2, 4)
    else:
        with rig.refuses(f"token_idx.* {count}"):
            rig.call(rig.qkv(2, 2), **arguments)
    rig.append(token_idx=rig.index(5))


def test_the_host_never_reads_token_idx():
    """Reading a tensor on the meta device is an error."""
    rig = Rig(torch.device("meta"), rotary_dim=64)
    for is_prompt, tokens in ((True, 6), (False, 1)):
        for layer in range(LAYERS):
            context, keys, _ = rig.call(rig.qkv(2, tokens), layer_id=layer, is_prompt=is_prompt, token_idx=rig.index(4))
            assert (context.shape, keys.shape) == ((2, tokens, 256), (2, 2, rig.capacity, 64))


def serve_steps(rig, run, qkv, token_idx):
    """Refills the inputs for each of several steps, and checks what `run` returns for each layer."""
    for _ in range(4):
        qkv.copy_(rig.qkv(rig.rows, 1))
        token_idx.fill_(rig.tokens + 1)
        arguments = {"is_prompt": False, "token_idx": token_idx}
        results = run()
        rig.remember([rig.check(layer, qkv.clone(), results[layer], None, arguments) for layer in range(LAYERS)])


@needs_gpu
def test_one_cuda_graph_serves_every_step_of_every_prompt(gpu):
    rig = Rig(gpu, rotary_dim=64)
    rig.prompt(2, 20)
    qkv, token_idx = rig.qkv(2, 1), rig.index(21)

    def step():
        return [rig.call(qkv, layer_id=layer, token_idx=token_idx) for layer in range(LAYERS)]

    step()  # compiles the kernel, which cannot be done during a capture
    graph = torch.cuda.CUDAGraph()
    with on_the_kernels(True), torch.cuda.graph(graph):
        results = step()

    def replay():
        graph.replay()
        return results

    serve_steps(rig, replay, qkv, token_idx)
    rig.prompt(2, 3, padding=5, token_idx=rig.index(3))
    serve_steps(rig, replay, qkv, token_idx)


def test_a_step_compiles_as_one_graph(device):
    rig = Rig(device, rotary_dim=64)
    rig.prompt(2, 5, token_idx=rig.index(5))
    qkv, token_idx = rig.qkv(2, 1), rig.index(6)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step():
        return [rig.call(qkv, layer_id=layer, token_idx=token_idx) for layer in range(LAYERS)]

    serve_steps(rig, step, qkv, token_idx)
