"""Attention written out from its definition, and the rule for how far from it a result may be.

Each function works in the dtype of its first argument. In float64 it gives the exact answer; in the dtype under test
it is the plain PyTorch implementation whose error sets the tolerance.
"""

import torch

HIDING_TERM = -65504.0


def visible(tokens, key_count, device, *, causal=False, window=None, mask=None, key_bias=None):
    """Which keys each query sees, [B or 1, H or 1, S, T]. `mask` and `key_bias` are 4-D, of any length."""
    behind = _distances(tokens, key_count, device)
    sees = torch.ones_like(behind, dtype=torch.bool)
    if causal:
        sees = sees & (behind >= 0)
    if window is not None:
        sees = sees & (behind.abs() < min(window, tokens + key_count))
    for term in (mask, key_bias):
        if term is not None:
            sees = sees & _fit(term if term.dtype == torch.bool else term.double() > HIDING_TERM, key_count)
    return sees


def weights(scores, *, scale=1.0, softcap=None, alibi_slopes=None, sinks=None, **rules):
    """The weights of scores [B, H, S, T]. `alibi_slopes` is [H] or [B, H], `sinks` [H]; `rules` go to `visible`."""
    dtype, (tokens, key_count) = scores.dtype, scores.shape[2:]
    scores = scores * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        distances = _distances(tokens, key_count, scores.device).abs()
        scores = scores - (alibi_slopes.double()[..., None, None] * distances).to(dtype)
    for term in (rules.get("key_bias"), rules.get("mask")):
        if term is not None and term.dtype != torch.bool:
            scores = scores + _fit(term, key_count).to(dtype)
    sees = visible(tokens, key_count, scores.device, **rules)
    logits = torch.where(sees, scores, -torch.inf)
    if sinks is not None:
        logits = torch.cat((logits, sinks.to(dtype).view(1, -1, 1, 1).expand(*scores.shape[:3], 1)), 3)
    return torch.where(sees, logits.softmax(-1)[..., :key_count], 0)


def attention(q, k, v, *, scale=None, **options):
    """Attends q [B, S, H, D] to k and v [B, T, Hkv, D], with the options of `weights`. V's NaNs count as 0."""
    group = q.shape[2] // k.shape[2]
    k, v = (x.to(q.dtype).repeat_interleave(group, 2) for x in (k, v))
    scores = torch.einsum("bshd,bthd->bhst", q, k)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return torch.einsum("bhst,bthd->bshd", weights(scores, scale=scale, **options), torch.where(v.isnan(), 0, v))


def rotate(x, positions, inv_freq, interleaved=False, scale=1.0):
    """Turns x [B, S, H, D] to positions [B or 1, S]. An angle is by definition a float32 product."""
    angles = (positions.to(x.device, torch.float32)[:, :, None, None] * inv_freq.to(x.device, torch.float32)).double()
    cos, sin = (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)
    pairs = torch.arange(len(inv_freq), device=x.device)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(inv_freq))
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


def assert_accurate(actual, reference, what="the result"):
    """FlashAttention's rule: at most 2x the largest and 1.5x the mean error of plain PyTorch in the same dtype.

    `reference(dtype)` computes the answer in a dtype.
    """
    exact, plain = reference(torch.float64), reference(actual.dtype)
    assert exact.dtype == torch.float64
    assert plain.dtype == actual.dtype
    assert actual.shape == exact.shape, f"{what} has shape {list(actual.shape)}, not {list(exact.shape)}"
    assert plain.isfinite().all(), "the plain implementation overflowed, so it sets no tolerance"
    if actual.numel() == 0:
        return
    error, plain_error = (actual.double() - exact).abs(), (plain.double() - exact).abs()

    # On a few numbers the plain errors are a matter of luck, and can be 0, so the limits have a floor. It is one
    # rounding of the result to its dtype, plus a few in float32, where the exponential, sum and quotient are taken.
    rounding = torch.finfo(actual.dtype).eps / 2 + 4 * torch.finfo(torch.float32).eps
    max_limit = max(2 * plain_error.max().item(), rounding * exact.abs().max().item())
    mean_limit = max(1.5 * plain_error.mean().item(), rounding * exact.abs().mean().item())

    if not (error.max() <= max_limit and error.mean() <= mean_limit):
        raise AssertionError(_describe(what, actual, exact, error, max_limit, mean_limit))


def _describe(what, actual, exact, error, max_limit, mean_limit):
    finite = error.isfinite()
    ranked = torch.where(finite, error, torch.inf)
    worst = tuple(int(i) for i in torch.unravel_index(ranked.argmax(), error.shape))
    wrong = (ranked > max_limit).nonzero()
    lines = [
        f"{what}, {actual.dtype} {list(actual.shape)} on {actual.device}, is too far from float64:",
        f"max error {error[finite].max().item() if finite.any() else torch.nan:.3g} (limit {max_limit:.3g}), "
        f"mean error {error[finite].mean().item():.3g} (limit {mean_limit:.3g}), "
        f"{int(actual.isnan().sum())} NaN, {int(actual.isinf().sum())} inf, {len(wrong)} of {error.numel()} wrong",
        f"worst at {list(worst)}: {actual[worst].item():.6g} in place of {exact[worst].item():.6g}",
    ]
    if len(wrong):
        lines += [
            f"wrong along dimension {dim}: {_runs(wrong[:, dim].unique().tolist())}" for dim in range(error.dim())
        ]
    return "\n".join(lines)


def _runs(indices):
    """Sorted indices as "0-3, 8, 10-11": the pattern tells which tile, head or channel is at fault."""
    members = set(indices)
    starts = [i for i in indices if i - 1 not in members]
    ends = [i for i in indices if i + 1 not in members]
    runs = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    return ", ".join(runs[:12]) + (", ..." if len(runs) > 12 else "")


def _distances(tokens, key_count, device):
    """How far each key lies behind each query, [1, 1, S, T], when the last query stands at the last key."""
    query_at = torch.arange(key_count - tokens, key_count, device=device)
    return (query_at[:, None] - torch.arange(key_count, device=device))[None, None]


def _fit(term, key_count):
    """A term cut to T keys, or filled up to them with 0 (False)."""
    missing = term.new_zeros(*term.shape[:3], max(0, key_count - term.shape[3]))
    return torch.cat((term[..., :key_count], missing), 3)
