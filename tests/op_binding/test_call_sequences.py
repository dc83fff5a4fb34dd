"""Whatever the order of calls, good and bad, each result matches float64."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from tests.op_binding.bad_calls import NAMES, assert_refused
from tests.op_binding.rig import Rig

ROWS = st.integers(1, 4)
TOKENS = st.sampled_from([1, 1, 2, 4, 7, 18, 33])  # for the decode kernel and for a prefill kernel
TERMS = st.sampled_from([None, "mask", "alibi"])

while_stored = precondition(lambda self: self.rig.tokens)


class Calls(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device = device

    @initialize(
        rotary_dim=st.sampled_from([16, 64]),
        rotate_half=st.booleans(),
        triangular_masking=st.booleans(),
        local_attention=st.booleans(),
        window_size=st.integers(1, 12),
        rows=ROWS,
        tokens=TOKENS,
    )
    def start(self, rows, tokens, **config):
        """With a prompt, since most rules need one: else a run is little but prompts."""
        self.rig = Rig(self.device, **config)
        self.rig.prompt(rows, tokens)

    def terms(self, kind, rows, keys):
        if kind == "mask":
            keep = self.rig.noise(rows, 1, 1, keys) > -0.5
            return {"attn_mask": keep[:, 0, 0], "rules": {"mask": keep}}
        if kind == "alibi":
            bias = self.rig.noise(rows, self.rig.heads, 1, keys)
            return {"alibi": bias.flatten(0, 1), "rules": {"key_bias": bias}}
        return {}

    @rule(rows=ROWS, tokens=TOKENS, kind=TERMS, padding=st.sampled_from([None, None, 0, 1]))
    def prompt(self, rows, tokens, kind, padding):
        if padding is None:
            self.rig.prompt(rows, tokens, **self.terms(kind, rows, tokens))
        else:
            self.rig.prompt(rows, tokens, padding=padding, token_idx=self.rig.index(tokens))

    @while_stored
    @rule(tokens=TOKENS, kind=TERMS, static=st.booleans(), dropped_rows=st.sampled_from([0, 0, 1]))
    def append(self, tokens, kind, static, dropped_rows):
        rig = self.rig
        rows, total = max(1, rig.rows - dropped_rows), rig.tokens + tokens
        if total > rig.capacity:
            with rig.refuses(f"holds 40 tokens, and this call needs {total}"):
                rig.call(rig.qkv(rows, tokens))
        else:
            rig.append(tokens, rows, token_idx=rig.index(total) if static else None, **self.terms(kind, rows, total))

    @rule(name=st.sampled_from(NAMES), is_prompt=st.booleans(), layer_id=st.integers(0, 1))
    def bad_call(self, name, is_prompt, layer_id):
        rig = self.rig
        is_prompt = is_prompt or rig.tokens in (0, rig.capacity)
        assert_refused(rig, name, rig.rows or 1, is_prompt=is_prompt, layer_id=layer_id)

    @while_stored
    @rule()
    def append_to_too_many_rows(self):
        with self.rig.refuses("this call (needs|goes on with)"):
            self.rig.call(self.rig.qkv(self.rig.rows + 1, 1))

    @while_stored
    @rule(repeats=st.integers(1, 3))
    def repeat(self, repeats):
        rig = self.rig
        if rig.rows * repeats > rig.batch:
            with rig.refuses(f"holds 4 sequences, and this call needs {rig.rows * repeats}"):
                rig.workspace.repeat_kv_cache(rig.rows, repeats)
        else:
            rig.repeat(rig.rows, repeats)

    @while_stored
    @rule(dropped=st.integers(1, 5))
    def crop(self, dropped):
        self.rig.crop(max(1, self.rig.tokens - dropped))

    @while_stored
    @rule(rows=ROWS)
    def reset_and_append(self, rows):
        self.rig.workspace.reset_cache()
        self.rig.remember(None)
        self.rig.append(rows=rows)

    @while_stored
    @rule()
    def release_and_retake(self):
        rig = self.rig
        rig.workspace.release_workspace()
        assert rig.workspace.retake_workspace()
        with rig.refuses("holds 0 tokens" if rig.tokens < rig.capacity else "holds 40 tokens"):
            rig.call(rig.qkv(rig.rows, 1))
        rig.histories = None


def test_any_sequence_of_calls_matches_float64(device):
    run_state_machine_as_test(lambda: Calls(device), settings=settings(max_examples=28, stateful_step_count=25))
