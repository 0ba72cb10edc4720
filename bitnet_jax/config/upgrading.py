"""Work that release 0.1.0 began goes on as it began, though configs have gained keys since."""

import dataclasses
import logging

from bitnet_jax.config.loading import FORMAT_VERSION, dump_config
from bitnet_jax.config.schema import Config

log = logging.getLogger(__name__)

# Each later key as `dump_config` writes it, with the value that does what the first version did.
_LATER_LINES = (
    *("holdout: legacy", "scale_group: null", "convert: false"),
    *("quantizer_options: []", "float_layers: []", "float_projections: []"),
)


def keeping_split(config: Config, saved: Config) -> Config:
    """What began on the legacy split stays on it, though its config file can't have asked for that."""
    if saved.data.holdout != "legacy" or config.data.holdout == "legacy":
        return config
    log.info("Keeping the validation text that this began with: data.holdout=legacy.")
    return dataclasses.replace(config, data=dataclasses.replace(config.data, holdout="legacy"))


def comparable_text(config: Config) -> str:
    """What the first version wrote for this config, plus any later setting that makes a difference."""
    lines = dump_config(config).replace(f"format_version: {FORMAT_VERSION}", "format_version: 1", 1).splitlines(True)
    return "".join(line for line in lines if line.strip() not in _LATER_LINES)
