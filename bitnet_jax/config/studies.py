"""What the files of an ablation and of a probe share. Each has keys of its own, and settings for its training runs."""

from collections.abc import Iterable, Mapping
from typing import Any

from bitnet_jax.config.yaml_text import split_override
from bitnet_jax.errors import InputError

Settings = dict[str, str]
"""Each dotted key's value, as it would be typed in an override."""


def apply_overrides(content: dict[str, Any], overrides: Iterable[str], alternatives: Mapping[str, str]) -> Settings:
    """Set the study's own keys in `content`, and return the dotted ones, which are settings of every arm.

    Setting a key removes the one that `alternatives` gives for it.
    """
    settings: Settings = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        key = "dir" if key.strip() == "run.dir" else key.strip()
        if not equals:
            raise InputError(f"An override has the form key=value, with no spaces; got {override!r}.")
        if "." in key:
            settings.pop(key, None)  # The order decides between train.steps and train.epochs.
            settings[key] = text
        else:
            content.pop(alternatives.get(key, key), None)
            _, content[key] = split_override(f"{key}={text}", lambda key: key in ("base", "dir", "baseline"))
    return settings
