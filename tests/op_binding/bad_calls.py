"""Calls that SoftmaxContextOp must refuse, for a rig with the default sizes and a rotary."""

import functools

import torch


@functools.cache
def _bad_calls(device, float_dtype, rows, keys):
    """Name: (the arguments that spoil a call of one token which sees `keys` keys, a pattern for the message)."""

    def ones(*shape, dtype=torch.bool, device=device):
        return torch.ones(shape, dtype=dtype, device=device)

    def terms(*shape, device=device):
        return ones(*shape, dtype=float_dtype, device=device)

    qkv = terms(rows, 1, 512)
    return {
        "input of 2 dimensions": ({"query_key_value": qkv[0]}, r"query_key_value.*\[1, 512\]"),
        "no tokens": ({"query_key_value": qkv[:, :0]}, r"query_key_value.*not empty"),
        "input too narrow": ({"query_key_value": qkv[..., 1:]}, "query_key_value is 511 wide.* 8 heads"),
        "input dtype": ({"query_key_value": qkv.half()}, f"query_key_value must be {float_dtype}.*float16"),
        "no heads": ({"heads": 0}, "heads must be at least 1, and is 0"),
        "heads not in groups": ({"num_kv": 3}, "heads must be a multiple of num_kv, 3, and is 4"),
        "too many rows": ({"query_key_value": terms(5, 1, 512)}, "holds 4 sequences, and this call needs 5"),
        "too many tokens": ({"query_key_value": terms(rows, 41, 512)}, f"40 tokens, and this call needs {keys + 40}"),
        "too many layers": ({"num_layers": 3}, "holds 2 layers, and this call needs 3"),
        "layer past the last": ({"layer_id": 2}, "layer_id.*num_layers, 2, and is 2"),
        "negative layer": ({"layer_id": -1}, "layer_id.*-1"),
        "scale of zero": ({"norm_factor": 0.0}, "norm_factor.*0.0"),
        "scale of NaN": ({"norm_factor": torch.nan}, "norm_factor.*nan"),
        "mask too long": ({"attn_mask": ones(rows, keys + 1)}, rf"attn_mask.*{keys}\].*{keys + 1}\]"),
        "mask rows": ({"attn_mask": ones(7, keys)}, rf"attn_mask.*\[{rows}, {keys}\].*\[7, {keys}\]"),
        "mask heads": ({"attn_mask": ones(rows, 3, 1, keys)}, rf"attn_mask.*\[{rows}, 4, 1, .*\[{rows}, 3, 1, "),
        "mask queries": ({"attn_mask": ones(rows, 1, 2, keys)}, rf"attn_mask.*\[{rows}, 4, 1, .*\[{rows}, 1, 2, "),
        "mask of 3 dimensions": ({"attn_mask": ones(rows, 1, keys)}, rf"attn_mask.*\[{rows}, 1, {keys}\]"),
        "mask dtype": ({"attn_mask": ones(rows, keys, dtype=torch.complex64)}, "mask.*complex64"),
        "mask device": ({"attn_mask": ones(rows, keys, device="meta")}, f"attn_mask is on meta.*{device}"),
        "mask not a tensor": ({"attn_mask": [[1]]}, "attn_mask.*list"),
        "alibi rows": ({"alibi": terms(8 * rows, 1, keys)}, rf"alibi.*\[{4 * rows}, 1, .*\[{8 * rows}, 1, "),
        "alibi too long": ({"alibi": terms(4 * rows, 1, keys + 1)}, rf"alibi.* {keys}\].* {keys + 1}\]"),
        "alibi too short": ({"alibi": terms(4 * rows, 1, keys - 1)}, rf"alibi.* {keys}\].* {keys - 1}\]"),
        "alibi dtype": ({"alibi": ones(4 * rows, 1, keys, dtype=torch.int64)}, "alibi.*int64"),
        "alibi device": ({"alibi": terms(4 * rows, 1, keys, device="meta")}, "alibi is on meta"),
        "positions shape": ({"position_ids": ones(rows, 2, dtype=torch.int64)}, rf"position_ids.*\[{rows}, 2\]"),
        "positions dtype": ({"position_ids": terms(rows, 1)}, f"position_ids.*{float_dtype}"),
        "positions device": ({"position_ids": ones(rows, 1, dtype=torch.int64, device="meta")}, "position_ids.*meta"),
        "positions not a tensor": ({"position_ids": [[0]]}, "position_ids.*list"),
        "token_idx not a tensor": ({"token_idx": keys}, "token_idx.*int"),
        "token_idx dtype": ({"token_idx": terms(1)}, f"token_idx.*{float_dtype}"),
        "token_idx size": ({"token_idx": ones(3, dtype=torch.int64)}, "token_idx must hold 1.*holds 3"),
        "token_idx device": ({"token_idx": ones(1, dtype=torch.int64, device="meta")}, "token_idx is on meta"),
    }


NAMES = list(_bad_calls("cpu", torch.float32, 1, 1))


def assert_refused(rig, name, rows, *, is_prompt, layer_id=0):
    print(f"the bad call: {name}")  # for the report of a failure
    changes, message = _bad_calls(rig.device, rig.dtype, rows, 1 if is_prompt else rig.tokens + 1)[name]
    arguments = {"query_key_value": rig.qkv(rows, 1), "is_prompt": is_prompt, "layer_id": layer_id} | changes
    with rig.refuses(message):
        rig.call(**arguments)
