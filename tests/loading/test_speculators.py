"""Our EAGLE-3 arithmetic against that of the `speculators` package, on the same weights."""

import pytest
import torch

from tests.loading.eagle_checkpoints import eagle_for, tapped_states
from tests.loading.test_eagle import VARIANTS, Pair
from tests.models.twins import inject, random_model, token_ids

KNOWN, DRAFTS = 12, 3
# The package has no drafter that is narrower than its target, and rotates part of a head only once it is patched.
SHARED = [name for name in VARIANTS if name not in ("narrower", "partial rope")]


@pytest.fixture(scope="module")
def model():
    return random_model("llama")


@pytest.fixture
def speculator(model, tmp_path):
    """Makes the package's own model of a drafter, which finds the target's weights by their folder."""
    package = pytest.importorskip("speculators.models.eagle3")

    def make(eagle):
        model.save_pretrained(tmp_path / "target")
        stored = eagle.config("speculators")
        stored["speculators_config"]["verifier"]["name_or_path"] = str(tmp_path / "target")
        config = package.Eagle3SpeculatorConfig(**stored)
        config.transformer_layer_config._attn_implementation = "eager"
        made = package.Eagle3DraftModel(config).eval()
        absent, unknown = made.load_state_dict(eagle.weights, strict=False)
        assert not unknown and all(key.startswith("verifier") for key in absent)
        return made

    return make


def their_logits(speculator, model, ids):
    """It drafts from every token at once, with the text's own tokens in the place of its choices."""
    steps, following = [], ids[:, 1:]
    tapped = tapped_states(model, ids[:, :-1], speculator.target_layer_ids)
    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        speculator.lm_head.register_forward_hook(lambda *call: steps.append(call[2][:, KNOWN - 1])),
    ):
        speculator(tapped, following, torch.zeros_like(following), ttt_steps=DRAFTS)
    return torch.stack(steps, 1)


@pytest.mark.parametrize("variant", SHARED)
def test_what_the_package_saves_drafts_as_it_does(device, model, speculator, tmp_path, variant):
    theirs, ids = speculator(eagle_for(model, **VARIANTS[variant])), token_ids(1, KNOWN + DRAFTS, "cpu")
    theirs.save_pretrained(tmp_path / "drafter")
    expected, pair = their_logits(theirs, model, ids), Pair(tmp_path / "drafter", model, device)
    # Its training mask leaves a window where the first draft has it, and ours moves on with each.
    alike = slice(1 if variant == "window" else DRAFTS)
    torch.testing.assert_close(pair.logits(ids.to(device), KNOWN)[:, alike], expected[:, alike], rtol=2e-4, atol=2e-4)


def test_the_packages_model_is_a_drafter_and_is_read_again_once_it_has_changed(device, model, speculator):
    theirs, ids = speculator(eagle_for(model)), token_ids(1, KNOWN + DRAFTS, "cpu")
    pair = Pair(theirs, model, device)
    assert pair.read(theirs) is pair.drafter
    with torch.no_grad():
        theirs.fc.weight.neg_()
    pair.drafter = pair.read(theirs)
    expected = their_logits(theirs, model, ids)
    torch.testing.assert_close(pair.logits(ids.to(device), KNOWN), expected, rtol=2e-4, atol=2e-4)


def test_the_packages_model_is_refused_where_transformers_loop_runs(device, model, speculator):
    theirs, engine = speculator(eagle_for(model)), inject(random_model("llama"), device)
    with pytest.raises(ValueError, match="an EAGLE drafter needs ds_ops' loop, which cannot run because"):
        engine.generate(token_ids(1, 4, device), assistant_model=theirs, num_beams=2, max_new_tokens=2)
