"""Work goes on as it began, though configs have gained keys, and defaults and presets have changed."""

import json
import logging
from collections.abc import Iterable

from bitnet_jax.config.loading import FORMAT_VERSION, dump_config, flatten, given_settings, override
from bitnet_jax.config.schema import Config
from bitnet_jax.config.tuning import FITTED_KEYS, TUNING_KEYS

log = logging.getLogger(__name__)

_EARLIER_DATA = {"holdout": "legacy", "packing": "legacy", "long_records": "drop"}
# Each later key as `dump_config` writes it, with the value that does what the first version did.
_LATER_LINES = (
    *("holdout: legacy", "scale_group: null", "convert: false"),
    *("quantizer_options: []", "float_layers: []", "float_projections: []"),
    *("head_dim: null", "qk_norm: false", "rope_scaling: null"),
    *("branch_from: null", "keep_steps: []"),
    *("packing: legacy", "chat_template: null"),
    *("tasks: []", "task_limit: null", "task_chat: false"),
    *("objective: next_token", "dpo:", "beta: 0.1", "grpo:", "reward: null", "samples: 8", "max_new_tokens: 128"),
    *("kl: 0.0", "long_records: drop"),
)


def first_release_overrides(config: Config) -> list[str]:
    """They make `config` what release 0.1.0 made of the same files and overrides."""
    presets = (f"{key}={text}" for key, _, text in config.revised)
    return [*untuned_overrides(config), "data.holdout=legacy", "data.packing=legacy", *presets]


def untuned_overrides(config: Config) -> list[str]:
    """Before release 0.2.0, a tune had pretraining's optimizer settings, and long records were dropped."""
    return ["data.long_records=drop", *_as_overrides(config, TUNING_KEYS if _is_tune(config) else ())]


def as_begun(config: Config, saved: Config) -> Config:
    """A run keeps its split, its batches, its preset's values and the values that were chosen for it."""
    now, then = flatten(config), flatten(saved)
    earlier = [f"data.{key}={value}" for key, value in _EARLIER_DATA.items() if then[f"data.{key}"] == value]
    earlier += [f"{key}={text}" for key, _, text in config.revised if saved.data.holdout == "legacy"]
    chosen = [*TUNING_KEYS * _is_tune(config), *FITTED_KEYS * (not config.run.branch_from)]
    chosen = [key for key in chosen if key not in given_settings(config) and key in given_settings(saved)]
    overrides = [text for text in earlier if now[key := text.partition("=")[0]] != then[key]]
    overrides += _as_overrides(saved, chosen)
    if changes := [text for text in overrides if now[key := text.partition("=")[0]] != then[key]]:
        log.info(f"Keeping what this began with: {' '.join(changes)}.")
    return override(config, overrides) if overrides else config


def _is_tune(config: Config) -> bool:
    return bool(config.model.init_from and not config.run.branch_from)


def _as_overrides(config: Config, keys: Iterable[str]) -> list[str]:
    return [f"{key}={json.dumps(flatten(config)[key])}" for key in keys]


def comparable_text(config: Config) -> str:
    """What the first version wrote for this config, plus any later setting that makes a difference."""
    lines = dump_config(config).replace(f"format_version: {FORMAT_VERSION}", "format_version: 1", 1).splitlines(True)
    return "".join(line for line in lines if line.strip() not in _LATER_LINES)
