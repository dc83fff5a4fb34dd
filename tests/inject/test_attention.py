"""The attention tier: what reaches the op, what is left to the original attention, and what else keeps working."""

import copy
import pickle

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, CLIPConfig, T5Config
from transformers.models.phimoe import modeling_phimoe

import ds_ops
from ds_ops.inject.attention import masks
from scripts.small_models import WINDOW, small_model
from tests.inject.both_tiers import both_originals
from tests.models.twins import assert_ran_on_ds_ops, assert_same_logits, inject, left_padded, token_ids

GREEDY = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def pair(device, original="sdpa", model_type="phimoe", **options):
    model = small_model(model_type, original, **options)
    return inject(copy.deepcopy(model), device), model.to(device)


def recording(targets):
    """A backend for torch.compile that notes what its graphs call."""

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    return backend


def generated(model, inputs, **options):
    return torch.stack(model.generate(**inputs, **GREEDY, disable_compile=True, **options).logits)


@both_originals
@pytest.mark.parametrize("window", [None, WINDOW])
@pytest.mark.parametrize("lengths", [[9, 9], [9, 3]], ids=["full", "padded"])
def test_padding_and_windows_cost_no_dense_mask(device, attend, monkeypatch, original, window, lengths):
    engine, untouched = pair(device, original, sliding_window=window, num_hidden_layers=2)
    inputs = left_padded(lengths, device)
    expected = generated(untouched, inputs)
    monkeypatch.setattr(masks, "_build", None)
    for cache in ("dynamic", "static"):
        attend.reset_mock()
        assert_same_logits(generated(engine, inputs, cache_implementation=cache), expected)
        options = [call.args[3] for call in attend.call_args_list]
        assert len(options) == 2 * 4
        assert (options[0].causal, options[0].window) == (True, window)
        assert all(each.mask is None or each.mask.shape[1:3] == (1, 1) for each in options)
        if lengths == [9, 9]:
            assert all(each.mask is None for each in (options if cache == "dynamic" else options[:2]))
    assert_ran_on_ds_ops(engine)


@both_originals
@pytest.mark.parametrize("form", ["packed", "4-D"])
@torch.no_grad()
def test_any_other_mask_goes_to_the_op_dense(device, attend, original, form):
    engine, untouched = pair(device, original)
    inputs = {"input_ids": token_ids(1, 8, device), "use_cache": False}
    if form == "packed":
        inputs["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]], device=device)
    else:
        inputs["attention_mask"] = torch.randn(1, 1, 8, 8, device=device)
    assert_same_logits(engine(**inputs).logits, untouched(**inputs).logits)
    assert attend.call_args.args[3].mask.shape == (1, 1, 8, 8)


@both_originals
@torch.no_grad()
def test_tokens_that_see_no_key_get_the_original_result_too(device, original):
    engine, untouched = pair(device, original)
    mask = torch.tensor([[0] * 4 + [1] * 5, [1] * 2 + [0] * 7], device=device)
    inputs = {"input_ids": token_ids(2, 9, device), "attention_mask": mask}
    assert_same_logits(engine(**inputs).logits, untouched(**inputs).logits)


@pytest.mark.parametrize("hidden", [torch.finfo(torch.float32).min, -torch.inf])
@torch.no_grad()
def test_a_row_that_an_additive_mask_hides_gets_the_result_of_sdpa(device, hidden):
    engine, untouched = pair(device)
    mask = torch.zeros(1, 1, 8, 8).index_fill(2, torch.tensor(3), hidden)
    ids = token_ids(1, 8, "cpu")
    # On the CPU, since torch's GPU kernels differ among themselves in such a row.
    assert_same_logits(engine(ids.to(device), mask.to(device)).logits.cpu(), untouched.cpu()(ids, mask).logits)


@both_originals
@torch.no_grad()
def test_a_mask_that_the_model_edits_in_place_is_honoured(device, original):
    def hide_a_key(layer, args, kwargs):
        kwargs["attention_mask"][:, :, 3:, 2] = False if original == "sdpa" else torch.finfo(torch.float32).min

    engine, untouched = pair(device, original)
    ids = token_ids(1, 8, device)
    before = untouched(ids).logits
    for model in (engine.module, untouched):
        model.model.layers[1].self_attn.register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert not torch.allclose(untouched(ids).logits, before, atol=0.01)
    assert_same_logits(engine(ids).logits, untouched(ids).logits)


@both_originals
def test_autograd_runs_the_original_attention_and_warns_once(device, attend, caplog, original):
    engine, untouched = pair(device, original)
    ids = token_ids(2, 8, device)
    for model in (engine, untouched):
        model(ids, labels=ids).loss.backward()
    assert_same_logits(engine.model.embed_tokens.weight.grad, untouched.model.embed_tokens.weight.grad)
    [(reason, calls)] = ds_ops.report(engine).unserved.items()
    assert (reason.split()[0], calls, attend.called) == ("autograd", 4, False)
    assert caplog.text.count("original attention") == 1


@both_originals
@torch.no_grad()
def test_dropout_runs_the_original_attention(device, original):
    logits = []
    engine, untouched = pair(device, original, attention_dropout=0.5)
    for model in (engine, untouched):
        torch.manual_seed(0)
        logits.append(model.train()(token_ids(2, 8, device)).logits)
    assert_same_logits(*logits)
    assert "dropout" in next(iter(ds_ops.report(engine).unserved))


@pytest.mark.parametrize("scaling", [-0.5, 1e-20])
@torch.no_grad()
def test_a_scale_that_the_op_refuses_runs_the_original_attention(device, scaling):
    engine, untouched = pair(device, "eager")
    for model in (engine.module, untouched):
        model.model.layers[0].self_attn.scaling = scaling
    ids = token_ids(2, 8, device)
    assert_same_logits(engine(ids).logits, untouched(ids).logits)
    assert ds_ops.report(engine).unserved == {"scaling is not a number from 1e-18 to 1e+18": 1}


@pytest.mark.parametrize("where", ["call", "config"])
@torch.no_grad()
def test_attention_weights_come_from_the_original_attention(device, tmp_path, where):
    flag = {"output_attentions": True}
    engine, untouched = pair(device, "eager", **flag if where == "config" else {})
    inputs = left_padded([8, 3], device) | (flag if where == "call" else {})
    assert_same_logits(engine(**inputs).attentions, untouched(**inputs).attentions)
    assert ds_ops.report(engine).unserved == {"output_attentions is set": 4}
    engine.save_pretrained(tmp_path)


@both_originals
@torch.no_grad()
def test_an_argument_that_the_original_attention_does_not_read_passes_by(device, original):
    engine, untouched = pair(device, original)
    ids = token_ids(2, 8, device)
    assert_same_logits(engine(ids, novelty=1).logits, untouched(ids, novelty=1).logits)
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("option", ["named", "quoted"])
@torch.no_grad()
def test_an_unknown_argument_that_it_reads_goes_to_the_original_attention(device, attend, monkeypatch, option):
    stock = modeling_phimoe.eager_attention_forward

    def eager_attention_forward(module, query, key, value, mask, scaling, named=1, **others):
        return stock(module, query, key, value, mask, scaling * named * others.get("quoted", 1))

    monkeypatch.setattr("ds_ops.inject.attention.interface.is_stock", bool)  # as if a later transformers had written it
    monkeypatch.setattr(modeling_phimoe, "eager_attention_forward", eager_attention_forward)
    engine, untouched = pair(device, "eager")
    inputs = {"input_ids": token_ids(2, 8, device), option: 3}
    assert_same_logits(engine(**inputs).logits, untouched(**inputs).logits)
    assert (ds_ops.report(engine).unserved, attend.called) == ({f"{option} was passed": 4}, False)


def pair_with_sinks(device, model_type="granite_swa", **options):
    """The sinks differ, and are large enough to take much of the weight."""
    model = small_model(model_type, "eager", **options)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data = 2 * torch.randn_like(parameter) + 2
    return inject(copy.deepcopy(model), device), model.to(device)


@pytest.mark.parametrize("model_type", ["granitemoe_swa", "granite_swa", "mimo_v2_flash"])
@torch.no_grad()
def test_sinks_reach_the_op_as_the_layers_own_parameter(device, attend, model_type):
    engine, untouched = pair_with_sinks(device, model_type)
    inputs = left_padded([9, 3], device)
    assert_same_logits(engine(**inputs).logits, untouched(**inputs).logits)  # also where padding sees its sink alone
    for call, layer in zip(attend.call_args_list, engine.model.layers, strict=True):
        assert call.args[3].sinks is layer.self_attn.sinks
    assert_same_logits(generated(engine, inputs), generated(untouched, inputs))
    assert_ran_on_ds_ops(engine)
    assert ds_ops.report(engine).layers == 4


def test_sinks_that_are_trained_alone_get_their_gradient(device):
    engine, untouched = pair_with_sinks(device)
    ids, gradients = token_ids(2, 8, device), []
    for model in (engine.module, untouched):
        sinks = model.requires_grad_(False).model.layers[0].self_attn.sinks.requires_grad_()
        gradients += torch.autograd.grad(model(ids, labels=ids).loss, sinks)
    assert_same_logits(*gradients)


@torch.no_grad()
def test_sinks_that_the_original_attention_would_not_read_are_left_to_it(device, attend):
    engine, untouched = pair(device, "eager")
    inputs = {"input_ids": token_ids(2, 8, device), "s_aux": torch.ones(4, device=device)}
    assert_same_logits(engine(**inputs).logits, untouched(**inputs).logits)
    assert (ds_ops.report(engine).unserved, attend.called) == ({"s_aux was passed": 4}, False)


@torch.no_grad()
def test_a_compiled_forward_with_sinks_holds_the_op(device):
    engine, untouched = pair_with_sinks(device, "granite_swa", num_hidden_layers=1)
    targets, ids = [], token_ids(1, 8, device)
    engine.module.forward = torch.compile(engine.module.forward, backend=recording(targets), fullgraph=True)
    assert_same_logits(engine(ids).logits, untouched(ids).logits)
    assert any("ds_ops" in target for target in targets)


@torch.no_grad()
def test_autocast_gives_the_op_one_dtype(attend):
    engine, _ = pair(torch.device("cpu"))
    with torch.autocast("cpu", torch.bfloat16):
        engine(token_ids(2, 8, "cpu"))
    assert [tensor.dtype for tensor in attend.call_args.args[:3]] == [torch.bfloat16] * 3


@both_originals
def test_an_encoder_decoder_with_a_position_bias_runs_on_the_op(device, original):
    config = T5Config(vocab_size=97, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
    torch.manual_seed(0)
    untouched = AutoModelForSeq2SeqLM.from_config(config, attn_implementation=original).eval()
    engine, inputs = inject(copy.deepcopy(untouched), device), left_padded([8, 3], device)
    assert_same_logits(generated(engine, inputs), generated(untouched.to(device), inputs))
    report = ds_ops.report(engine)
    assert (report.layers, report.unserved) == (3, {})


@torch.no_grad()
def test_each_tower_of_a_composite_model_runs_on_the_op(device, attend):
    tower = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 32}
    config = CLIPConfig(text_config=tower, vision_config=tower | {"image_size": 8, "patch_size": 4})
    untouched = AutoModel.from_config(config).eval()
    engine = inject(copy.deepcopy(untouched), device)
    inputs = {"input_ids": token_ids(2, 6, device), "pixel_values": torch.randn(2, 3, 8, 8, device=device)}
    assert_same_logits(engine(**inputs).logits_per_text, untouched.to(device)(**inputs).logits_per_text)
    assert sorted(call.args[3].causal for call in attend.call_args_list) == [False, True]
    assert engine.config.text_config is engine.text_model.config


@torch.no_grad()
def test_a_model_that_shares_the_config_stays_untouched(device, attend):
    model = small_model("olmo")
    sibling = type(model)(model.config).eval()
    inject(model, device)
    sibling(token_ids(1, 4, "cpu"))
    assert (sibling.config._attn_implementation, attend.called) == ("sdpa", False)


def test_copies_of_an_injected_model_work_and_a_saved_one_is_stock(device, tmp_path):
    engine, untouched = pair(device)
    inputs = left_padded([8, 3], device)
    expected = generated(untouched, inputs)
    for model in (copy.deepcopy(engine.module), pickle.loads(pickle.dumps(engine.module)), engine.module):
        assert_same_logits(generated(model, inputs), expected)
        assert ds_ops.report(model).layers == 4
        assert_same_logits(generated(inject(model, device), inputs), expected)
    engine.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert reloaded.config._attn_implementation == "sdpa"
    assert_same_logits(generated(reloaded, inputs), expected)


def test_a_compiled_forward_holds_the_op_and_takes_the_masks_of_generate(device):
    targets = []
    engine, untouched = pair(device, num_hidden_layers=1)
    inputs = left_padded([8, 3], device)
    engine.module.forward = torch.compile(engine.module.forward, backend=recording(targets), fullgraph=True)
    assert_same_logits(generated(engine, inputs, cache_implementation="static"), generated(untouched, inputs))
    assert any("ds_ops" in target for target in targets)
