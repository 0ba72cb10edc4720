"""What `auto` stands for: rules from a depth to a shape, a length and a recipe. docs/planning.md has the evidence."""

import logging
import math
from collections.abc import Callable
from typing import Any

from bitnet_jax.config.architecture import LINEAR_ATTENTION
from bitnet_jax.config.data import TokenizerConfig
from bitnet_jax.config.schema import Config, ModelConfig
from bitnet_jax.errors import warn_once

log = logging.getLogger(__name__)

HEAD_SIZE = 64
TOKENS_PER_PARAMETER = 10
LARGEST_BATCH_TOKENS = 2**20
LONGEST_TUNED_STEPS = 3600
"""The learning rates stop falling with the length here, where our sweeps end."""
LARGEST_RAMPED_MODEL = 100e6
"""In active projection weights. The phases are untested at that size, and FSDP would gather floats during them."""


def vocabulary(width: int) -> int:
    return min(max(16 * width, 512), 2**16)


def active_weights(model: ModelConfig) -> int:
    """The projection weights that a token is multiplied by. A formula, as a config is read without JAX."""
    attention = (2 + model.attention_gate) * model.attention_width + 2 * model.kv_head_count * model.head_size
    delta_net = model.linear_sizes.channels + 2 * model.linear_sizes.value_width
    mixers = (delta_net if model.layer_type(layer) == LINEAR_ATTENTION else attention for layer in range(model.layers))
    ffn = model.ffn * (model.experts_per_token if model.experts else 1) + (model.shared_ffn or 0)
    return model.width * (sum(mixers) + 3 * ffn * model.layers)


def multiplied_weights(model: ModelConfig) -> int:
    """The projections' and the head's. The embedding is only looked up."""
    return active_weights(model) + model.width * vocabulary(model.width)


def batch_size_for(config: Config, tokens: float) -> int:
    batch_tokens = min(2048 * max(tokens / 2e6, 1) ** (2 / 3), LARGEST_BATCH_TOKENS)
    return max(_power_of_two(batch_tokens / config.model.context), 8, config.train.accumulate)


def _batch_size(config: Config) -> int:
    """It ignores train.steps, so that more steps never mean a slower step."""
    return batch_size_for(config, config.train.tokens or TOKENS_PER_PARAMETER * multiplied_weights(config.model))


def _usual_steps(config: Config) -> int:
    tokens = TOKENS_PER_PARAMETER * multiplied_weights(config.model)
    return math.ceil(tokens / (config.train.batch_size * config.model.context))


def _steps(config: Config) -> int:
    return config.known_steps or _usual_steps(config)


def _rate_factor(config: Config) -> float:
    return math.sqrt(128 / config.model.width * 600 / min(max(_steps(config), 600), LONGEST_TUNED_STEPS))


def _learning_rate(config: Config) -> float:
    if (name := config.optimizer.name) in ("muon", "normuon"):
        return _two_digits(0.026 * _rate_factor(config))
    if name != "adamw":
        warn_once(log, f"optimizer.lr=auto has no rule for {name}, so it gives AdamW's rate. Set optimizer.lr.")
    return _two_digits(3e-3 * min(576 / config.model.width, 1) ** 0.6)  # Not swept: it joins two published rates.


def _adamw_rate(config: Config) -> float | None:
    return _two_digits(0.03 * _rate_factor(config)) if config.optimizer.name in ("muon", "normuon") else None


def _phase(config: Config, share: float) -> int:
    """A model that is already trained has no use for the phases."""
    model = config.model
    if model.weights == "float" or model.init_from or active_weights(model) > LARGEST_RAMPED_MODEL:
        return 0
    if config.train.epochs:
        warn_once(
            log,
            "With train.epochs the length isn't known yet, so `auto` gives no float or ramp phase. Set train.tokens.",
        )
        return 0
    return int(share * _steps(config))


def _power_of_two(value: float) -> int:
    return 2 ** max(round(math.log2(value)), 0)


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


RULES: dict[str, Callable[[Config], Any]] = {
    "model.width": lambda config: HEAD_SIZE * config.model.layers,
    "model.heads": lambda config: max(config.model.width // (config.model.head_dim or HEAD_SIZE), 1),
    "model.ffn": lambda config: 3 * config.model.width,
    "model.context": lambda config: min(max(_power_of_two(config.model.width * 0.9), 128), 2048),
    "tokenizer.vocab_size": lambda config: (
        vocabulary(config.model.width) if config.tokenizer.kind == "bpe" else TokenizerConfig.vocab_size
    ),
    "train.batch_size": _batch_size,
    "train.steps": _usual_steps,
    "optimizer.lr": _learning_rate,
    "optimizer.adamw_lr": _adamw_rate,
    "optimizer.weight_decay": lambda config: 0.05,
    "train.float_steps": lambda config: _phase(config, 0.2),
    "train.ramp_steps": lambda config: _phase(config, 0.6),
    "eval.every": lambda config: max(_steps(config) // 10, 1),
    "train.log_every": lambda config: min(max(_steps(config) // 50, 1), 100),
}
"""A rule reads only the keys above it, and those that have no rule."""
