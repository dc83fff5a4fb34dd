"""Random gated delta nets, and what they compute, written from the recurrence.

In float64 that is the exact answer. In another dtype it rounds where transformers' module does: the convolution and
the gates in that dtype, the rule in float32, and its result again before the norm.
"""

from itertools import accumulate, pairwise

import torch
from torch.nn import functional as F

from ds_ops import ops
from ds_ops.mixer_options import DeltaNet, DeltaRuns, DeltaShape, DeltaStates
from ds_ops.options import Norm
from tests import oracle
from tests.ops.harness import BF16, FP32, same_bits

STEP_TOKENS, CHUNK_TOKENS = 16, 64
MOST_TOKENS_ONE_BY_ONE = 300
# The logarithm of what a head forgets at a token: from a memory of 10,000 tokens to one of none.
MIXED_DECAYS, SLOW_DECAYS, FAST_DECAYS = (-7, 0.5), (-10, -7), (0, 3)


def rms_normed(x, norm):
    wide = x.to(torch.promote_types(x.dtype, FP32))
    return (wide / (wide.square().mean(-1, keepdim=True) + norm.eps).sqrt()).to(x.dtype) * norm.weight.to(x.dtype)


def token_by_token(matrices, q, k, v, decays, rates):
    """The tensors are [Hv, S, any size]. Gives the results and the last matrices."""
    results = []
    for own_q, own_k, own_v, decay, rate in zip(*(x.split(1, 1) for x in (q, k, v, decays, rates)), strict=True):
        matrices = matrices * decay.exp()
        matrices = matrices + own_k.mT * (rate * (own_v - own_k @ matrices))
        results.append(own_q @ matrices)
    return torch.cat(results, 1), matrices


def chunk_by_chunk(matrices, q, k, v, decays, rates):
    """The same. A chunk's updates are linear in the matrix before it, so all chunks' systems are solved at once."""
    tokens = q.shape[1]
    padded = (F.pad(x, (0, 0, 0, -tokens % CHUNK_TOKENS)) for x in (q, k, v, decays, rates))
    q, k, v, decays, rates = (x.unflatten(1, (-1, CHUNK_TOKENS)).transpose(0, 1) for x in padded)
    sums = decays.cumsum(2)
    between = (sums - sums.mT).clamp(max=0).exp().tril()
    system = (rates * between * (k @ k.mT)).tril(-1) + torch.eye(CHUNK_TOKENS).to(q)
    solved = torch.linalg.solve_triangular(system, rates * torch.cat((v, sums.exp() * k), 3), upper=False)
    from_values, from_matrix = solved.split([v.shape[3], k.shape[3]], 3)
    reads, weights, writes = sums.exp() * q, between * (q @ k.mT), ((sums[:, :, -1:] - sums).exp() * k).mT
    results = []
    for chunk, kept in enumerate(sums[:, :, -1:].exp()):
        updates = from_values[chunk] - from_matrix[chunk] @ matrices
        results.append(reads[chunk] @ matrices + weights[chunk] @ updates)
        matrices = kept * matrices + writes[chunk] @ updates
    return torch.cat(results, 1)[:, :tokens], matrices


class DeltaLayer:
    """A net with its states. `inputs`, [slots, taps, channels], are the convolution's last ones in each slot."""

    def __init__(self, target, slots, heads=(2, 4), sizes=(128, 128, 4), dtype=BF16, decays=MIXED_DECAYS, **form):
        self.target, self.dtype, self.shape = target, dtype, DeltaShape(*heads, *sizes)
        _, value_heads, key_size, value_size, taps = shape = self.shape
        decay_log = torch.linspace(*decays, value_heads)[torch.randperm(value_heads)].to(target.device, dtype)
        norm = Norm(False, 1 + 0.3 * self._randn(value_size), None, 1e-6)
        filters = 0.5 * self._randn(shape.channels, taps)
        self.net = DeltaNet(shape, filters, decay_log, 0.5 * self._randn(value_heads), norm, **form)
        self.has_kernels = sizes == (128, 128, 4) and value_heads % 4 == 0
        self.inputs = self._randn(slots, taps, shape.channels)
        matrices = 0.1 * target.randn(slots, value_heads, key_size, value_size, dtype=FP32)
        self.states = DeltaStates(matrices, torch.stack([self._as_history(each) for each in self.inputs]))

    def projection(self, *tokens, likeness=0.5):
        """All tokens have `likeness` of their variance in common, since near-orthogonal keys would hide a bad solve."""
        _, value_heads, _, value_size, _ = self.shape
        width = self.shape.channels + value_heads * (value_size + 2)
        return (1 - likeness) ** 0.5 * self._randn(*tokens, width) + likeness**0.5 * self._randn(width)

    def spoil(self, slot):
        self.inputs[slot] = self.states.matrices[slot] = self.states.history[slot] = torch.nan

    def runs(self, lengths, counts=None, slots=None, accepted=None, **rest):
        """From lists. `counts` make a batch ragged."""
        lists = None if counts is None else [0, *accumulate(counts)], slots, accepted
        bounds, slots, accepted = (None if each is None else self.target.ints(each) for each in lists)
        lengths = lengths if isinstance(lengths, int) else self.target.ints(lengths)
        return DeltaRuns(lengths, bounds, slots, accepted=accepted, **rest)

    def mix(self, projected, runs, states=None):
        """Also proves which kernels ran. Beside chunks, a step is needed only for what the host cannot see."""
        has_chunks = projected.shape[1] > STEP_TOKENS and self.dtype is not FP32
        has_chunks = has_chunks and not runs.is_trial and runs.accepted is None
        expected = {"delta_chunks"} if has_chunks else set()
        expected |= {"delta_step"} if not has_chunks or any(map(torch.is_tensor, runs[:3])) else set()
        with self.target.launching_all(expected if self.has_kernels else set()):
            return ops.mix_delta(projected, self.net, states or self.states, runs)

    def check(self, projected, runs, mix=None):
        """Holds the result and every slot against the oracle. `mix()` may make the call in another way."""
        old, given = DeltaStates(*(each.clone() for each in self.states)), projected.clone()
        out = mix() if mix else self.mix(projected, runs)
        assert out.shape == (*projected.shape[:2], self.shape.value_heads * self.shape.value_size)
        assert out.dtype == self.dtype and same_bits(projected, given)

        rows, out = projected.flatten(0, 1), out.flatten(0, 1).unflatten(1, (self.shape.value_heads, -1))
        is_served = torch.zeros(len(rows), dtype=torch.bool, device=rows.device)
        exact, plain, written = [], [], {}
        for tokens, length, source, target in self._sound_sequences(projected, runs):
            before = [each[source] if length else torch.zeros_like(each[0]) for each in (old.matrices, self.inputs)]
            exact.append(self.expected(rows[tokens], *before, torch.float64))
            plain.append(self.expected(rows[tokens], *before, self.dtype))
            is_served[tokens] = True
            if not runs.is_trial:
                written[target] = torch.cat((before[1], self._parts(rows[tokens])[0]))[-self.shape.taps :]

        def reference(part, join):
            return lambda dtype: join([each[part] for each in (exact if dtype is torch.float64 else plain)])

        if runs.accepted is None:
            numbers = (~is_served & ~out.isnan().flatten(1).all(1)).nonzero().flatten().tolist()
            assert not numbers, f"tokens {numbers} belong to no sound sequence, and are not NaN"
            if exact:
                oracle.assert_accurate(
                    out[is_served], reference(0, torch.cat), "the result [served token, head, value]"
                )
        if written:
            what = f"the matrices [slot of {list(written)}, head, key, value]"
            oracle.assert_accurate(self.states.matrices[list(written)], reference(1, torch.stack), what)
        for slot, (matrices, history) in enumerate(zip(*self.states, strict=True)):
            self.inputs[slot] = written.get(slot, self.inputs[slot])
            expected = self._as_history(self.inputs[slot])
            assert slot in written or same_bits(matrices, old.matrices[slot]), f"slot {slot}'s matrices were written"
            assert same_bits(history, expected), (
                f"slot {slot}'s history is wrong at [head, channel, tap] {(history != expected).nonzero()[:8].tolist()}"
            )
        return out

    def expected(self, rows, matrices, inputs, dtype, rule=None):
        """One sequence's result [S, Hv, Dv], and its last matrices."""
        _, _, key_size, _, taps = self.shape
        net, wide = self.net, torch.promote_types(dtype, FP32)
        qkv, z, b, a = self._parts(rows.to(dtype))
        window, filters = torch.cat((inputs[1:].to(dtype), qkv)).to(wide), net.filters.to(wide)
        convolved = sum(window[tap : tap + len(rows)] * filters[:, tap] for tap in range(taps)).to(dtype)
        q, k, v = (x.transpose(0, 1).to(wide) for x in self._by_value_head(F.silu(convolved)))
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        decays = -net.decay_log.to(wide).exp() * F.softplus(a.to(wide) + net.decay_bias.to(wide))
        if rule is None:  # transformers takes more than one token in chunks
            most = MOST_TOKENS_ONE_BY_ONE if dtype is torch.float64 else 1
            rule = token_by_token if len(rows) <= most else chunk_by_chunk
        gates = decays.T[..., None], b.sigmoid().to(wide).T[..., None]
        result, matrices = rule(matrices.to(wide), q / key_size**0.5, k, v, *gates)
        normed = rms_normed(result.transpose(0, 1).to(dtype), net.norm)
        return (normed * F.silu(z.to(wide)).view(normed.shape)).to(dtype), matrices

    def _randn(self, *shape):
        return self.target.randn(*shape, dtype=self.dtype)

    def _parts(self, rows):
        """Q, K and V together, z, b and a, each [S, its width]."""
        key_heads, value_heads, key_size, value_size, _ = self.shape
        owners = key_heads if self.net.by_key_head else 1
        keys, values, gates = (each // owners for each in (key_heads * key_size, value_heads * value_size, value_heads))
        pieces = rows.split([keys, keys, values, values] * owners + [gates, gates] * owners, 1)
        vectors, gates = pieces[: 4 * owners], pieces[4 * owners :]
        parts = vectors[0::4] + vectors[1::4] + vectors[2::4], vectors[3::4], gates[0::2], gates[1::2]
        return [torch.cat(each, 1) for each in parts]

    def _by_value_head(self, qkv):
        """q, k and v, each [S, Hv, its size]."""
        key_heads, value_heads, key_size, value_size, _ = self.shape
        q, k, v = qkv.split([key_heads * key_size, key_heads * key_size, value_heads * value_size], 1)
        q, k = (x.unflatten(1, (key_heads, -1)).repeat_interleave(value_heads // key_heads, 1) for x in (q, k))
        return q, k, v.unflatten(1, (value_heads, -1))

    def _as_history(self, inputs):
        return torch.cat(self._by_value_head(inputs), 2).permute(1, 2, 0).contiguous()

    def _sound_sequences(self, projected, runs):
        """The tokens, length, source and target of each."""
        batch, tokens, _ = projected.shape
        bounds = range(0, (batch + 1) * tokens, tokens) if runs.cu_seqlens is None else runs.cu_seqlens.tolist()
        for number, (start, stop) in enumerate(pairwise(bounds)):
            stop = stop if runs.accepted is None else min(stop, start + int(runs.accepted[number]))
            length = runs.lengths if isinstance(runs.lengths, int) else int(runs.lengths[number])
            slots = [number, number] if runs.slots is None else runs.slots[:, number].tolist()
            if start < stop and length >= 0 and all(0 <= slot < len(self.inputs) for slot in slots):
                yield slice(start, stop), length, *slots
