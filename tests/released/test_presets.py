"""Presets get better, and what release 0.1.0 began with one still resumes with the same command."""

import hashlib

import pytest

import bitnet_jax
from bitnet_jax import InputError, load_config
from bitnet_jax.config import override
from bitnet_jax.config.loading import as_begun, checked, comparable_text
from bitnet_jax.migrations.configs import ablation_marks, ablation_overrides
from tests.support import interrupt_at

# The start of the SHA-256 of what that release's dump_config wrote for each preset.
RELEASED = {
    "bitnet_135m": "2a0ab0d57f8c4cd1",
    "bitnet_2b4t": "23a107cd96537483",
    "quickstart": "889128e5dfe6b0b3",
    "shakespeare_cpu": "1c5e8fcd468d685b",
    "shakespeare_gpu": "d035cd80b233d0a2",
    "smollm2_ternary": "96d0155354d22162",
    "streaming_demo": "623769d946023e54",
}


def as_released(config):
    return override(config, ablation_overrides(ablation_marks({}), config))


@pytest.mark.parametrize("name", RELEASED)
def test_a_presets_first_values_are_known(name):
    text = comparable_text(as_released(checked(load_config(name))))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == RELEASED[name]


@pytest.mark.parametrize("name", RELEASED)
def test_one_override_gives_a_presets_float_twin(name):
    twin = load_config(name, ["model.weights=float"])
    assert twin == override(load_config(name), ["model.weights=float"])
    assert (twin.model.quantizer, twin.model.scale_group, twin.train.convert) == ("absmean", None, False)
    with pytest.raises(InputError, match=r"model\.quantizer has no effect"):
        load_config(name, ["model.weights=float", "model.quantizer=trust_mask"])


def test_only_what_the_preset_chose_is_put_back():
    saved = as_released(load_config("bitnet_135m"))
    assert as_begun(load_config("bitnet_135m"), saved) == saved
    chosen = load_config("bitnet_135m", ["optimizer.name=normuon"])
    assert as_begun(chosen, saved) == override(saved, ["optimizer.name=normuon"])
    later = load_config("bitnet_135m", ["data.holdout=legacy"])
    assert as_begun(later, later) == later


@pytest.mark.parametrize(("name", "rate"), [("bitnet_135m", 6e-3), ("bitnet_2b4t", 2.4e-3)])
def test_work_that_began_before_the_scaling_rules_keeps_its_rates(name, rate):
    today, marker = load_config(name), dict.fromkeys(("legacy_split", "legacy_packing", "legacy_tuning"), False)
    saved = override(today, ablation_overrides(ablation_marks(marker), today))
    assert (saved.optimizer.lr, saved.optimizer.adamw_lr, saved.optimizer.weight_decay) == (rate, None, 0.1)
    assert saved != today and as_begun(checked(today), saved) == saved


@pytest.mark.slow
def test_the_same_command_resumes_a_run_of_a_revised_preset(held_out, tmp_path):
    small = "model.context=8 train.steps=6 train.float_steps=0 train.ramp_steps=0 train.log_every=1 run.sample_tokens=0"
    config = load_config(
        "shakespeare_cpu", [*small.split(), "mesh.data=1", f"data.train={held_out}", f"run.dir={tmp_path}/run"]
    )
    with pytest.raises(KeyboardInterrupt):
        bitnet_jax.train(as_released(config), interrupt_at(3))
    with pytest.raises(InputError, match="'muon' -> 'normuon'"):
        bitnet_jax.train(override(config, ["optimizer.name=normuon"]))
    assert bitnet_jax.train(config).step == 6
    assert load_config(tmp_path / "run/config.yaml").optimizer == as_released(config).optimizer
