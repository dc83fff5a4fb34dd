"""Our generation loop gives transformers' tokens, and gives way to transformers' loop with a reason."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, TopKLogitsWarper
from transformers.generation import BaseStreamer

import ds_ops
from ds_ops.models.compat import CACHE_NAME
from ds_ops.ops import kernels
from ds_ops.runtime.token_step import TokenStep
from tests.models.twins import (
    EVERY_PICK,
    FAMILIES,
    VOCABULARY,
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    left_padded,
    random_model,
    stepwise_logits,
    token_ids,
    twins,
    why_no_graph,
    with_weights_in,
)
from tests.ops.test_choose import assert_drawn_from


class Recorder(BaseStreamer):
    def __init__(self, on_put=lambda count: None):
        self.calls, self.on_put = [], on_put

    def put(self, value):
        self.calls.append((value.device.type, value.tolist()))
        self.on_put(len(self.calls))

    def end(self):
        self.calls.append("end")


def assert_ran_our_loop(engine):
    assert_ran_on_ds_ops(engine)
    how = f"with no graph, because {reason}" if (reason := why_no_graph(engine)) else "one CUDA graph a token"
    assert ds_ops.report(engine).loop == f"ds_ops, {how}"


def assert_same_tokens(engine, untouched, **request):
    ours, theirs = (model.generate(**request) for model in (engine, untouched))
    assert (ours.tolist(), ours.dtype, ours.device) == (theirs.tolist(), theirs.dtype, theirs.device)
    return ours


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_untouched_tokens_while_its_workspace_grows(device, family):
    engine, untouched = twins(family, device, {"max_out_tokens": 8})
    for inputs in (left_padded([3, 7], device), {"input_ids": token_ids(2, 1, device)}):
        assert_same_tokens(engine, untouched, **inputs, max_new_tokens=30, repetition_penalty=1.3)
        assert_ran_our_loop(engine)


def test_any_lengths_and_end_tokens_give_the_untouched_tokens_stream_and_cache(device):
    engine, untouched = twins("mistral", device, {"max_out_tokens": 6})

    @settings(max_examples=25)
    @given(
        st.lists(st.integers(1, 16), min_size=1, max_size=3),
        st.integers(1, 14),
        st.integers(0, 6),
        st.sampled_from([None, 5, [*range(1, VOCABULARY, 4), 500], [*range(1, VOCABULARY - 5)]]),
        st.sampled_from([1.0, 0.7, 2.0]),
    )
    def check(lengths, most, least, ends, penalty):
        request = left_padded(lengths, device) | {"max_new_tokens": most, "min_new_tokens": min(least, most)}
        request |= {"eos_token_id": ends, "repetition_penalty": penalty, "return_dict_in_generate": True}
        streamers = Recorder(), Recorder()
        ours, theirs = (m.generate(**request, streamer=s) for m, s in zip((engine, untouched), streamers, strict=True))
        assert (type(ours), list(ours)) == (type(theirs), list(theirs))
        assert ours.sequences.tolist() == theirs.sequences.tolist()
        assert streamers[0].calls == streamers[1].calls
        assert ours[CACHE_NAME].get_seq_length() == theirs[CACHE_NAME].get_seq_length()
        assert_same_logits(*(output[CACHE_NAME].layers[0].keys for output in (ours, theirs)))
        assert_ran_our_loop(engine)

    check()


@pytest.mark.parametrize("family", ["gemma3_text", "opt", "bloom"])
def test_embeddings_limits_in_total_length_and_a_second_turn_give_the_untouched_tokens(device, family):
    engine, untouched = twins(family, device)
    ids, ends = token_ids(2, 9, device), list(range(1, 90))
    embeddings = untouched.get_input_embeddings()(ids).detach()
    for request in (
        {"inputs_embeds": embeddings, "max_new_tokens": 8, "min_new_tokens": 4, "repetition_penalty": 1.5},
        {"inputs_embeds": embeddings, "input_ids": ids, "max_length": 20, "min_length": 13},
        {"inputs": ids.int(), "generation_config": GenerationConfig(max_length=20, min_length=13)},
    ):
        assert_same_tokens(engine, untouched, **request, eos_token_id=ends)
        assert_ran_our_loop(engine)

    cache = DynamicCache(config=untouched.config)
    ids = torch.cat([engine.generate(ids, max_new_tokens=9, **{CACHE_NAME: cache}), ids], 1)
    request = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6}
    expected = untouched.generate(ids, **request)
    assert engine.generate(ids, **request, **{CACHE_NAME: copy.deepcopy(cache)}).tolist() == expected.tolist()
    only_new = engine.generate(ids[:, 17:], **request, **{CACHE_NAME: cache})
    assert only_new.tolist() == expected[:, 17:].tolist()
    assert_ran_our_loop(engine)


def test_sampling_repeats_under_one_seed_and_has_the_untouched_distribution(device):
    engine, untouched = twins("llama", device, {"max_out_tokens": 8})
    request = {"do_sample": True, "temperature": 0.7, "top_k": 6, "top_p": 0.9, "min_p": 0.2, "repetition_penalty": 1.2}
    prompt = token_ids(1, 3, device)

    def sample(seed):
        torch.manual_seed(seed)
        return engine.generate(prompt, **request, max_new_tokens=3, num_return_sequences=3000)

    drawn = sample(1)
    assert_ran_our_loop(engine)
    assert torch.equal(drawn, sample(1))
    assert not torch.equal(drawn, sample(2))

    paths, chances = prompt, torch.ones(1, device=device, dtype=torch.float64)
    for _ in range(3):
        request["attention_mask"] = torch.ones_like(paths)
        step = untouched.generate(paths, **request, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
        following = step.scores[0].double().softmax(1)
        rows, tokens = following.nonzero(as_tuple=True)
        paths, chances = torch.cat([paths[rows], tokens[:, None]], 1), chances[rows] * following[rows, tokens]
    counts = (drawn[:, None] == paths).all(2).sum(0)
    assert counts.sum() == len(drawn)
    assert_drawn_from(counts.cpu(), chances.cpu())


def hook_head(model):
    model.lm_head.register_forward_hook(lambda *io: -io[2])


def hook_model(model):
    model.register_forward_hook(lambda *io: io[2].logits.neg_() is None or None)


def flip_inputs(model):
    prepare = model.prepare_inputs_for_generation

    def flipped(input_ids, inputs_embeds=None, **kwargs):
        return prepare(VOCABULARY - 1 - input_ids, **kwargs)

    model.prepare_inputs_for_generation = flipped


OTHER_LOOPS = {
    "the mode is beam search": {"num_beams": 2},
    "NoRepeatNGramLogitsProcessor": {"no_repeat_ngram_size": 1},
    "function is among the logits": {"logits_processor": LogitsProcessorList([lambda ids, scores: -scores])},
    "TopKLogitsWarper": {"logits_processor": LogitsProcessorList([TopKLogitsWarper(3, filter_value=50.0)])},
    "use_cache is off": {"use_cache": False},
    "prefill_chunk_size": {"prefill_chunk_size": 2},
    "the head has a forward hook": hook_head,
    "the model has a forward hook": hook_model,
    "prepare_inputs_for_generation was replaced": flip_inputs,
}


@pytest.mark.parametrize("reason", OTHER_LOOPS)
def test_what_the_loop_lacks_runs_transformers_loop_and_the_report_says_why(device, reason):
    engine, untouched = twins("llama", device)
    assert ds_ops.report(engine).loop is None
    request = OTHER_LOOPS[reason]
    if callable(request):
        for model in (engine.module, untouched):
            request(model)
        request = {}
    assert_same_tokens(engine, untouched, input_ids=token_ids(1, 5, device), max_new_tokens=8, **request)
    report = ds_ops.report(engine)
    assert report.loop.startswith("transformers, because ") and reason in report.loop
    assert f"  loop:   {report.loop}" in str(report).splitlines()
    assert_ran_on_ds_ops(engine)


def test_settings_are_read_as_transformers_reads_them(device):
    engine, untouched = twins("gemma2", device)
    ids = token_ids(1, 5, device)
    for model in (engine, untouched):
        model.generation_config.cache_implementation = "hybrid"  # as Gemma's checkpoints have it, and it means nothing
        with pytest.raises(ValueError, match="Contrastive Search"):
            model.generate(ids, penalty_alpha=0.6, max_new_tokens=4)
    assert_same_tokens(engine, untouched, input_ids=ids, max_new_tokens=4)
    assert_ran_our_loop(engine)


def test_embeddings_or_a_head_of_another_width_are_refused_and_the_next_call_works(device):
    engine, ids = inject(random_model("llama"), device, torch.bfloat16), token_ids(1, 3, device)
    expected, head = engine.generate(ids, max_new_tokens=4), engine.module.lm_head
    with pytest.raises(ValueError, match="inputs_embeds is 64 wide, and the model's embeddings 96"):
        engine.generate(inputs_embeds=head.weight.new_zeros(1, 4, 64), max_new_tokens=4)
    engine.module.lm_head = torch.nn.Linear(64, VOCABULARY, device=device, dtype=torch.bfloat16)
    with pytest.raises((ValueError, RuntimeError), match=r"64.*96|96.*64"):
        engine.generate(ids, max_new_tokens=4)
    engine.module.lm_head = head
    assert torch.equal(engine.generate(ids, max_new_tokens=4), expected)


def test_a_new_head_and_changed_weights_are_used_by_the_next_call(device):
    engine, untouched = twins("gptj", device)
    request = {"input_ids": token_ids(2, 5, device), "max_new_tokens": 8}
    before = assert_same_tokens(engine, untouched, **request)
    for model in (engine.module, untouched):
        torch.manual_seed(3)
        model.lm_head = torch.nn.Linear(128, VOCABULARY).to(device)
        model.transformer.h[0].mlp.fc_out.weight.data.neg_()
    assert not torch.equal(assert_same_tokens(engine, untouched, **request), before)
    assert_ran_our_loop(engine)


def test_a_table_of_positions_is_used_to_its_last_row_and_only_a_step_past_it_is_refused(device):
    engine, untouched = twins("gpt2", device)
    ids = token_ids(1, 120, device)
    whole = assert_same_tokens(engine, untouched, input_ids=ids, max_new_tokens=9, repetition_penalty=9.0)
    assert_same_tokens(
        engine, untouched, input_ids=ids, max_new_tokens=50, repetition_penalty=9.0, eos_token_id=int(whole[0, -1])
    )
    with pytest.raises(ValueError, match="positions 0 to 127, and this call needs 128"):
        engine.generate(ids, max_new_tokens=10)
    assert_same_tokens(engine, untouched, input_ids=ids, max_new_tokens=3)


def test_ctrl_c_leaves_the_engine_and_the_callers_cache_usable(device):
    engine, untouched = twins("llama", device)
    ids, cache = token_ids(2, 5, device), DynamicCache()
    expected = untouched.generate(ids, max_new_tokens=12)

    def interrupt(count):
        if count == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.generate(ids, max_new_tokens=12, streamer=Recorder(interrupt), **{CACHE_NAME: cache})
    assert cache.get_seq_length() == 8
    assert torch.equal(engine.generate(expected[:, :9], max_new_tokens=8, **{CACHE_NAME: cache}), expected)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("drafting", [{}, {"prompt_lookup_num_tokens": 2}], ids=["plain", "speculating"])
def test_wherever_ctrl_c_falls_a_retry_from_what_the_caller_has_gives_the_same_tokens(device, family, drafting):
    engine, untouched = twins(family, device, {"max_out_tokens": 4})
    ids = token_ids(1, 6, device)
    expected = untouched.generate(ids, max_length=10)

    def attempt(line):
        """Interrupts that line of ds_ops' loop and cache, and returns the number of lines that ran."""
        cache, streamer, lines = DynamicCache(config=untouched.config), Recorder(), 0
        with torch.no_grad():
            engine(ids[:, :2], **{CACHE_NAME: cache})

        def trace(frame, event, _):
            nonlocal lines
            if not frame.f_code.co_filename.endswith(("own_loop.py", "runner.py", "token_step.py", "dynamic.py")):
                return None
            lines += event == "line"
            if lines == line and event == "line":
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            engine.generate(ids, max_length=10, streamer=streamer, **drafting, **{CACHE_NAME: cache})
        except KeyboardInterrupt:
            known = expected[:, : 6 + sum(call != "end" for call in streamer.calls[1:])]
            if known.shape[1] < 10:
                assert cache.get_seq_length() <= known.shape[1]
                assert torch.equal(engine.generate(known, max_length=10, **{CACHE_NAME: cache}), expected), line
        finally:
            sys.settrace(None)
        return lines

    lines = attempt(-1)
    for line in range(1, lines, lines // 25):
        attempt(line)


def test_an_error_before_the_first_token_leaves_the_callers_cache_as_it_was(device, monkeypatch):
    engine, untouched = twins("llama", device)
    ids, cache = token_ids(2, 5, device), DynamicCache()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ds_ops.ops, "choose", lambda *_: 1 / 0)
        engine.generate(ids, max_new_tokens=4, streamer=Recorder(), **{CACHE_NAME: cache})
    assert cache.get_seq_length() == 0
    assert_same_tokens(engine, untouched, input_ids=ids, max_new_tokens=4)


def test_a_cache_that_holds_the_whole_prompt_serves_and_a_longer_one_is_refused(device):
    engine, untouched = twins("llama", device)
    ids = token_ids(2, 5, device)
    with torch.no_grad():
        cache = engine(ids)[CACHE_NAME]
    ours = engine.generate(ids, max_new_tokens=6, **{CACHE_NAME: cache})
    assert torch.equal(ours, untouched.generate(ids, max_new_tokens=6))
    with pytest.raises(ValueError, match="the cache holds 10 tokens, and the prompt has only 5"):
        engine.generate(ids, max_new_tokens=6, **{CACHE_NAME: cache})
    assert cache.get_seq_length() == 10


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2"])
@pytest.mark.parametrize("token", [VOCABULARY, -1, 2**40])
@torch.no_grad()
def test_an_id_outside_the_vocabulary_in_a_step_raises_or_spoils_its_own_row_alone(device, family, token):
    engine, untouched = twins(family, device)
    ids = token_ids(2, 8, device)
    cache, expected = engine(ids[:, :5])[CACHE_NAME], untouched(ids).logits
    for place in range(5, 8):  # launch by launch, and then as a graph
        step = ids[:, place, None].clone()
        step[0] = token
        if device.type == "cuda":
            logits = engine(step, **{CACHE_NAME: cache}).logits[:, 0]
            assert logits[0].isnan().all()
        else:
            with pytest.raises(ValueError, match=f"input_ids holds {token}"):
                engine(step, **{CACHE_NAME: cache})
            logits = engine(ids[:, place, None], **{CACHE_NAME: cache}).logits[:, 0]
        assert_same_logits(logits[1], expected[1, place])


def test_sampling_from_nan_is_refused_and_the_next_call_works(device):
    engine, untouched = twins("llama", device)
    embeddings = torch.full((1, 3, 96), torch.nan, device=device)
    with pytest.raises(RuntimeError, match="the scores hold NaN or infinity"):
        engine.generate(inputs_embeds=embeddings, do_sample=True, max_new_tokens=5)
    assert_same_tokens(engine, untouched, input_ids=token_ids(1, 3, device), max_new_tokens=5)


def test_threads_and_inference_modes_that_share_an_engine_each_get_their_own_tokens(device):
    engine, untouched = twins("llama", device, {"max_out_tokens": 8})
    prompts = [token_ids(1 + seed % 2, 4 + seed, device, seed) for seed in range(8)]

    def generate(ids):
        with torch.inference_mode(ids.shape[1] % 4 < 2):
            return engine.generate(ids, max_new_tokens=20).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, prompts)) == [
            untouched.generate(ids, max_new_tokens=20).tolist() for ids in prompts
        ]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("dtype", "lengths"),
    [(torch.float16, [20]), (torch.bfloat16, [5, 20, 14]), (torch.bfloat16, [*range(11, 21)])],
    ids=str,
)
def test_a_steps_logits_err_at_most_twice_as_much_as_transformers_own(device, family, dtype, lengths, monkeypatch):
    model = random_model(family, **EVERY_PICK.get(family, {})).to(device)
    inputs, steps = left_padded(lengths, device), 24
    engine, run, ours = inject(copy.deepcopy(model), device, dtype), TokenStep.run, []
    monkeypatch.setattr(TokenStep, "run", lambda step: ours.append(run(step)[: len(lengths)].clone()))
    before = kernels.launches.copy()
    ids = engine.generate(**inputs, max_new_tokens=steps + 1)[:, :-1]
    assert_ran_our_loop(engine)
    if device.type == "cuda":  # one step launched, one captured, and all others replayed
        kinds = getattr(model.config, "layer_types", None) or []
        attentions = model.config.num_hidden_layers - kinds.count("linear_attention")
        assert (kernels.launches - before)["decode"] == 2 * attentions

    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps), value=1)
    exact, theirs = (
        stepwise_logits(each, ids, pieces, mask)[:, 20:].float()
        for each, pieces in ((model, [20 + steps]), (with_weights_in(dtype, model), [20] + [1] * steps))
    )
    for measure in (torch.max, torch.mean):
        assert measure((torch.stack(ours, 1) - exact).abs()) <= 2 * measure((theirs - exact).abs())
