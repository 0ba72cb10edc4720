import pytest

from bitnet_jax import InputError, load_config
from bitnet_jax.backends.tensors import active_weights
from bitnet_jax.config import scaling
from bitnet_jax.config.loading import as_begun, checked, dump_config, parse_config
from bitnet_jax.formats.exporting.limits import check_exportable


def scaled(*overrides):
    return load_config("scaled", overrides)


@pytest.mark.parametrize(("depth", "rate"), [(1, 0.037), (2, 0.026), (3, 0.021), (4, 0.018), (5, 0.016)])
def test_the_rates_are_those_that_the_sweeps_tested(depth, rate):
    config = scaled(f"model.layers={depth}", "train.steps=600")
    assert (config.model.width, config.model.heads, config.optimizer.lr) == (64 * depth, depth, rate)
    assert (config.train.float_steps, config.train.ramp_steps) == (120, 360)


def test_every_depth_gives_a_config_that_grows_with_it_and_is_stored_without_auto():
    configs = [scaled(f"model.layers={depth}") for depth in range(1, 49)]
    tokens = [each.train.steps * each.train.batch_size * each.model.context for each in configs]
    rates = [each.optimizer.lr for each in configs]
    assert tokens == sorted(tokens) and rates == sorted(rates, reverse=True)
    assert all(parse_config(dump_config(each), "dump") == each for each in configs[::8])


@pytest.mark.parametrize(
    "overrides",
    [
        "layers=3",
        "kv_heads=1 ffn=100 attention_gate=true",
        "experts=4 shared_ffn=32",
        "layers=3 layer_types=[linear_attention,full_attention] linear_heads=6 linear_key_heads=2 linear_value_dim=16",
    ],
)
def test_the_rules_count_the_models_real_weights(overrides):
    model = scaled(*(f"model.{each}" for each in overrides.split())).model
    assert scaling.active_weights(model) == active_weights(model)


@pytest.mark.parametrize("format", ["gguf", "ollama", "hf"])
def test_its_models_can_be_exported(format):
    assert check_exportable(scaled().model, None, format) is None


def test_what_is_set_holds_and_the_rest_follows_it():
    config = scaled("model.width=512", "train.batch_size=4", "train.tokens=1e6")
    assert (config.model.layers, config.model.heads, config.tokenizer.vocab_size) == (2, 8, 8192)
    assert (config.train.steps, config.known_steps, config.train.float_steps) == (None, 489, 97)
    assert scaled("model.weights=float").train.ramp_steps == scaled("model.init_from=x").train.ramp_steps == 0
    assert scaled("optimizer.name=adamw").optimizer.adamw_lr is None
    assert load_config("quickstart", ["optimizer.lr=auto"]).optimizer.lr == 0.018


def test_a_longer_run_resumes_with_the_rates_and_phases_that_it_began_with():
    saved = parse_config(dump_config(scaled("train.steps=1000")), "saved")
    resumed = as_begun(checked(scaled("train.steps=3000")), saved)
    assert (
        resumed
        == saved.with_settings({"train.steps": 3000, "eval.every": 300, "train.log_every": 60})
        != scaled("train.steps=3000")
    )
    other_batch = scaled("train.batch_size=64")
    assert as_begun(checked(scaled()), other_batch).train.steps == other_batch.train.steps
    changed = as_begun(checked(scaled("optimizer.lr=0.5", "model.layers=3")), saved)
    assert (changed.optimizer.lr, changed.model.width) == (0.5, 192)  # So the resume is refused.


def test_what_has_no_rule_is_said_or_refused(caplog):
    config = scaled("train.epochs=2.5", "optimizer.name=signum")
    assert (config.train.ramp_steps, config.optimizer.lr) == (0, 3e-3)
    assert "no float or ramp phase" in caplog.text and "no rule for signum" in caplog.text
    with pytest.raises(InputError, match="must be a whole number"):
        scaled("model.layers=auto")
    with pytest.raises(InputError, match="a rule for pretraining"):
        load_config("smollm2_ternary", ["optimizer.lr=auto"])
