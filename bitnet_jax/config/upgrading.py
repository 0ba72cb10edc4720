"""Work that release 0.1.0 began goes on as it began, though configs have gained keys and presets have changed."""

import logging

from bitnet_jax.config.loading import FORMAT_VERSION, dump_config, flatten, override
from bitnet_jax.config.schema import Config

log = logging.getLogger(__name__)

# Each later key as `dump_config` writes it, with the value that does what the first version did.
_LATER_LINES = (
    *("holdout: legacy", "scale_group: null", "convert: false"),
    *("quantizer_options: []", "float_layers: []", "float_projections: []"),
    *("head_dim: null", "qk_norm: false", "rope_scaling: null"),
    *("branch_from: null", "keep_steps: []"),
    *("packing: legacy", "chat_template: null"),
    *("tasks: []", "task_limit: null", "task_chat: false"),
    *("objective: next_token", "dpo:", "beta: 0.1", "grpo:", "reward: null", "samples: 8", "max_new_tokens: 128"),
    "kl: 0.0",
)


def first_release_overrides(config: Config) -> list[str]:
    """They make `config` what release 0.1.0 made of the same files and overrides."""
    return ["data.holdout=legacy", "data.packing=legacy", *(f"{key}={text}" for key, _, text in config.revised)]


def as_begun(config: Config, saved: Config) -> Config:
    """What release 0.1.0 began keeps its split, its batches and its preset's values, whatever its config file says."""
    now, then = flatten(config), flatten(saved)
    packing = ["data.packing=legacy"] * (saved.data.packing == "legacy")
    earlier = first_release_overrides(config) if saved.data.holdout == "legacy" else packing
    kept = [text for text in earlier if now[key := text.partition("=")[0]] != then[key]]
    if not kept:
        return config
    log.info(f"Keeping what this began with: {' '.join(kept)}.")
    return override(config, kept)


def comparable_text(config: Config) -> str:
    """What the first version wrote for this config, plus any later setting that makes a difference."""
    lines = dump_config(config).replace(f"format_version: {FORMAT_VERSION}", "format_version: 1", 1).splitlines(True)
    return "".join(line for line in lines if line.strip() not in _LATER_LINES)
