"""Launches each kernel on small inputs, for compute-sanitizer to watch: `python -m tests.kernels.small_cases`."""

import sys

import torch

import ds_ops
from ds_ops import ops
from ds_ops.expert_options import GatedPart, Routing
from ds_ops.fallback import quantized
from ds_ops.ops import attention_kernels, kernels, quantized_kernels
from ds_ops.options import Choice, Norm, Operands, Options, Projection
from ds_ops.runtime.speculation.tree import Outline
from tests.ops.delta import DeltaLayer
from tests.ops.experts import Mixture
from tests.ops.fp8_cache import Fp8Call
from tests.ops.harness import BF16, FP16, FP32, MANY_HEADS, Target, frequencies
from tests.ops.latent import LatentCall
from tests.ops.paging import scatter
from tests.ops.quantized import random_codes
from tests.ops.ragged import RaggedBatch
from tests.ops.test_adapters import low_rank
from tests.ops.test_choose import progress_of
from tests.ops.test_layers import stored_as
from tests.ops.test_rounds import planted
from tests.ops.test_tree import ancestors_of, moved_in_place

target = Target(torch.device("cuda"), None)


def step(tokens, lengths, masked=False, dtype=BF16, **shape):
    tensors = target.step(tokens, lengths, dtype=dtype, **shape)
    mask = target.keep(len(lengths), max(lengths) + tokens) if masked else None
    rotary = ds_ops.Rotary(frequencies(64))
    return ds_ops.attention_with_cache(*tensors, cache_lengths=target.ints(lengths), rotary=rotary, mask=mask)


def with_sinks(tokens, lengths, sink_dtype, heads=6, **shape):
    tensors, sinks = target.step(tokens, lengths, heads=heads, **shape), target.sinks(heads, max(lengths), sink_dtype)
    return ds_ops.attention_with_cache(*tensors, cache_lengths=target.ints(lengths), sinks=sinks)


def with_all_terms(tokens, **shape):
    q, k, v = target.qkv(tokens, 200, **shape)
    terms = target.slopes(1, 4), target.keep(2, 1, 1, 200), target.randn(2, 4, 1, 190)
    return ops.attend(q, k, v, Options(0.1, True, 150, 20.0, *terms))


def paged(tokens, lengths, block_size, **shape):
    q, *caches, k, v = target.step(tokens, lengths, **shape)
    table, caches = scatter(caches, [length + tokens for length in lengths], block_size)
    table[-1, 0] = 2**30
    return ds_ops.attention_with_cache(q, *caches, k, v, cache_lengths=target.ints(lengths), block_table=table)[:-1]


def ragged(counts, lengths, block_size=None):
    batch = RaggedBatch(target, counts, lengths, block_size)
    return batch.attend(rotary=ds_ops.Rotary(frequencies(64)), sinks=target.sinks(4, 100, BF16))


def on_fp8_cache(tokens, lengths, block_size=None, **shape):
    return Fp8Call(target._replace(prefill="any"), tokens, lengths, block_size, **shape).attend(
        target.rotation(64), causal=True, sinks=target.sinks(shape.get("heads", 4), 100)
    )


def tree(tokens):
    ancestors = ancestors_of([[token // 3 - 1 if token > 2 else token - 1 for token in range(tokens)]], target.device)
    options = Options(0.1, True, ancestors=ancestors, sinks=target.sinks(4, 300))
    return ops.attend_cached(Operands(*target.step(tokens, [300]), target.ints([300])), None, options)


def packed():
    q, k, v = (x[0] for x in target.qkv(260, 260, batch=1))
    bounds = target.ints([0, 30, 30, 260])
    return ds_ops.attention(q, k, v, causal=True, cu_seqlens_q=bounds, cu_seqlens_k=bounds)


def project(tokens, inputs, outputs, gated, normed=True, layout="whole", adds=True):
    x, (weight, bias) = target.randn(tokens, 1, inputs, dtype=BF16), target.randn(2, inputs, dtype=BF16)
    rows = target.randn(outputs * (1 + gated), inputs, dtype=BF16)
    projection = Projection(*stored_as(layout, rows, rows[:, 0].clone()), "silu", gated)
    add_to = x.new_zeros(tokens, 1, outputs) if adds else None
    return ops.project(x, projection, norm=Norm(True, weight, bias, 1e-5) if normed else None, add_to=add_to)


def project_codes(scheme, tokens, inputs, sizes, gated=False, normed=True):
    parts = [random_codes(scheme, size, inputs, "cuda")._replace(rounds_tokens=True) for size in sizes]
    projection = Projection(tuple(map(quantized.pack, parts)), (None,) * len(parts), "silu" if gated else None, gated)
    x, norm = target.randn(tokens, 1, inputs, dtype=BF16), Norm(False, None, None, 1e-5) if normed else None
    return ops.project(x, projection, norm=norm, add_to=x.new_zeros(tokens, 1, sum(sizes) >> gated))


def mix(form, tokens, number=16, **features):
    like = target.device, BF16
    routing, experts, _ = Mixture.random(like, Routing(2), number, 1096, 72, form, **features)
    return ops.mix_experts(target.randn(1, tokens, 1096), target.randn(1, tokens, number), routing, experts)


def score_and_mix(tokens):
    routing = Routing(4, groups=8, kept_groups=3, logit_scale=0.5, expert_scales=target.randn(160))
    experts, norm = (
        Mixture.random((target.device, BF16), routing, 160, 264, 8).experts,
        Norm(False, target.randn(264), None, 1e-6),
    )
    logits, x = ops.score_experts(target.randn(1, tokens, 264), target.randn(161, 264, dtype=FP32) / 16, norm)
    return ops.mix_experts(x, logits[..., 1:], routing, experts, shared=GatedPart(x, x[..., -1:]))


def delta(tokens, lengths, counts=None, slots=None, **form):
    """Without the tokens past the last bound, which are NaN."""
    layer = DeltaLayer(target, len(lengths) + 1, **form)
    projected = layer.projection(1 if counts else len(lengths), tokens)
    out = ops.mix_delta(projected, layer.net, layer.states, layer.runs(lengths, counts, slots))
    return out[:, : sum(counts)] if counts else out


def latent(tokens, lengths, block_size=None, masked=False, **shape):
    mask = target.keep(len(lengths), 1, 1, max(lengths) + tokens) if masked else None
    return ops.attend_latent(*LatentCall(target, tokens, lengths, block_size, **shape).arguments(mask))


def adapt(tokens, has_picks):
    like, weights = (target.device, BF16), (target.randn(40, 1096) / 30, target.randn(40, 1096) / 30)
    projection = Projection(weights, (None, None), "silu", True)
    parts = [[low_rank(20, 1096, 40, like), None], [low_rank(3, 1096, 40, like)] * 2]
    picks = (torch.arange(tokens, device="cuda", dtype=torch.int32) % 3 - 1)[None] if has_picks else None
    return ops.project_adapted(
        target.randn(1, tokens, 1096), projection, ops.adapters_of(parts, projection, BF16), picks
    )


def with_head_norms(size):
    norm = Norm(False, target.randn(size), None, 1e-6)
    operands = Operands(*target.step(3, [40, 0], size=size), target.ints([40, 0]))
    return ops.attend_cached(operands, target.rotation(64)._replace(norms=(norm, norm)), Options(0.1, True))


def normalize_heads():
    q, k, _ = target.qkv(3, 3, batch=1)
    norm = Norm(False, q[0, 0, 0].clone(), None, 1e-5)
    return torch.cat(ops.normalize_heads(q, norm, k, norm), 2)


def choose(vocabulary):
    logits = target.randn(2, vocabulary, dtype=BF16)
    progress = progress_of(logits, [Choice(samples=True, temperature=1.5, top_k=50, top_p=0.9), Choice()])
    ops.choose(logits, progress)
    return progress.tokens


def speculate(vocabulary):
    outline, some = Outline(2, 37, has_branches=True), torch.arange(0, vocabulary, 2, device="cuda").int()
    progress, tree = planted([[1, 2, 1, 2], [3, 4]], vocabulary, "cuda", Choice(samples=True, penalty=1.2, top_k=9), 4)
    for growth in outline.growths():
        logits = target.randn(2, growth.size - growth.first, len(some), dtype=BF16)
        ops.offer(logits, progress, tree, growth.first, growth.offers, some)
        ops.grow(progress, tree, growth)
    ops.offer(target.randn(2, outline.size, vocabulary, dtype=BF16), progress, tree)
    ops.accept(progress, tree, outline.size)
    return progress.tokens


def results():
    yield step(1, [0, 1500, 70])  # whole items, and one that is merged from several blocks
    yield step(1, [12000], heads=2, kv_heads=1)  # a merge in two rounds
    yield step(2, [5, 300], masked=True)
    yield step(1, [200] * 40, heads=8, kv_heads=8)  # several items to a block
    yield step(250, [0, 500])
    yield step(250, [0, 40], masked=True)
    yield step(20, [0] * 40)  # more blocks of queries than SMs
    yield step(16, [700], heads=10, kv_heads=2)  # the most rows, in two groups
    yield from (step(tokens, [3, 150], size=size) for tokens in (1, 140) for size in (72, 256))
    yield from (step(tokens, [3, 150], size=size) for tokens in (9, 70) for size in (264, 512))
    yield step(1, [1500], size=512, heads=2, kv_heads=1)  # a merge of wide heads
    yield step(20, [9], dtype=FP32, size=264)
    yield paged(2, [70, 15, 40], 16, size=320)
    yield latent(1, [0, 1500, 70], heads=3)
    yield latent(4, [5, 100], masked=True, heads=20, sizes=(192, 256, 512, 64))  # several groups of rows
    yield latent([1, 0, 5], [300, 9, 14], 16, spare=2, rope="split pairs")[:, :6]
    yield delta(3, [0, 5])
    yield delta(1, [0, 5] * 70)  # a block takes several heads
    yield delta(20, [5], dtype=FP32)
    yield delta(270, [5], by_key_head=True)  # more chunks than stages
    yield delta(92, [0, 4, 4, 9], [2, 70, 0, 17], [[0, 1, 2, 1], [0, 4, 2, 3]])
    yield delta(17, [3] * 20)  # several sequences to a block of the scan
    yield ops.gate(target.randn(2, 3, 5, 72), target.randn(2, 3, 5, 144)[..., 72:])
    yield from map(score_and_mix, (1, 7))
    yield from (with_all_terms(tokens) for tokens in (2, 150))
    yield with_sinks(1, [0, 1500, 70], BF16)
    yield with_sinks(3, [12000], FP16, heads=3, kv_heads=1)
    yield with_sinks(20, [9] * 40, BF16)
    yield with_sinks(40, [0, 9], FP32, dtype=FP32)
    yield packed()
    yield paged(2, [300, 15, 40], 16)
    yield paged(150, [30, 0], 48)
    yield ragged([1, 0, 150, 3, 20], [1500, 9, 30, 0, 200], 16)
    yield ragged([1] * 300 + [40], [5] * 301)  # more steps than the decode kernel remembers
    yield on_fp8_cache(6, [1500, 0], size=128)  # more new tokens than the loaders bring
    yield on_fp8_cache([1, 150, 2], [300, 400, 0], 16, size=128)
    yield on_fp8_cache(
        [1] * 63 + [2], [3000] + [40] * 63, 16, size=128, heads=16, kv_heads=8
    )  # teams, and their merges
    yield tree(41)
    yield moved_in_place(target.randn(2, 2, 2, 2, 9, 64), target.ints([1, 3]), [[0, 2, 6], [0, 1, 1]])
    yield ops.rotate(target.randn(2, 5, 3, 64), target.randn(1, 5, 12, dtype=FP32))
    with attention_kernels.portable_only():
        yield paged(150, [30, 0], 16)
        yield step(150, [0, 40], masked=True)
        yield step(70, [130], heads=MANY_HEADS)  # two tiles of queries to a warp
        yield packed()
        yield ragged([1, 150], [70, 30], 16)
    yield step(40, [0, 9], dtype=FP32)
    yield ops.softmax(target.randn(1, 2, 3, 300), Options(1.0, causal=True, sinks=target.sinks(2, 300, BF16)))
    yield project(3, 1096, 5001, gated=False)  # several tiles to a block, and a partial chunk
    yield project(5, 3080, 2500, gated=False, normed=False)  # the tokens stream
    yield project(8, 72, 150, gated=True)
    yield project(3, 1096, 200, gated=False, normed=False, layout="transposed")  # a cluster shares each tile
    yield project(3, 200, 2504, gated=True, layout="transposed")
    yield project(2, 200, 301, gated=False, layout=(0.6, 0.8))
    yield project(2, 200, 320, gated=False, layout=(0.5, 0.75, 0.875))
    if kernels.is_hopper(target.device):  # other GPUs give these to cuBLAS, on whose large products racecheck faults
        yield project(20, 2056, 301, gated=False, layout=(0.6, 0.8))  # more chunks than stages
        yield project(20, 2056, 4000, gated=False, layout=(0.5,))  # whole pieces, in clusters
        yield project(20, 200, 320, gated=False, layout=(0.5, 0.75, 0.875))
        yield project(70, 200, 150, gated=True, layout=(0.5,))
        yield project(300, 456, 200, gated=True, layout=(0.5,), adds=False)  # the pair of blocks shares its tokens
        yield project(140, 72, 9000, gated=True, adds=False)  # it shares its weights, and has several tiles
        yield project_codes("fp8 block", 520, 200, [192])  # FP8 products
    for scheme in ("fp8 block", "int4 g32 zeros"):
        yield project_codes(scheme, 3, 1096, [200, 200], gated=True)
        yield project_codes(scheme, 5, 3080, [301], normed=False)  # the tokens stream
        yield project_codes(scheme, 20, 2056, [200, 101])  # a cluster splits the inputs
    yield normalize_heads()
    yield from map(with_head_norms, (72, 264))
    for form in ("plain", "transposed", "mxfp4", "int4 g32 zeros"):
        yield from (mix(form, tokens, bias=True) for tokens in (1, 9, 300))  # lone pairs, narrow tiles and wide ones
    yield from (mix("plain", tokens, 300) for tokens in (1, 200))  # the most logits to a lane
    yield adapt(1, False)
    yield adapt(7, True)
    yield ops.embed(torch.ones(5, 75, device="cuda", dtype=torch.float16), torch.tensor([[4, 0, 3]], device="cuda"))
    yield project(9, 75, 75, gated=True)  # the norm and the activation by themselves, on rows that are not aligned
    yield speculate(97)
    yield speculate(20001)
    yield choose(97)
    yield choose(20001)  # a cluster
    yield choose(500_001)  # too many scores for shared memory
    yield quantized_kernels.expand((quantized.pack(random_codes("int4 g32 zeros", 192, 200, "cuda")),), BF16)
    if "--no-cublas" not in sys.argv:
        yield project_codes("int4 g32 zeros", 520, 200, [192])  # cuBLAS reads those while they are fresh


if __name__ == "__main__":
    for result in (cases := results()):
        print("line", cases.gi_frame.f_lineno, end=" ", flush=True)  # so that a fault names its case
        assert result.cpu().isfinite().all()
    print("launched:", *sorted(kernels.launches))
