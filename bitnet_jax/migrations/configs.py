"""Stored configs, and work that began under other defaults and presets. Each `config` here is a `Config`."""

import itertools
import json
import re
from typing import Any

_DATA_OF_VERSION = {
    "1": {"long_records": "drop", "packing": "legacy", "holdout": "legacy"},
    "2": {"long_records": "drop", "packing": "legacy"},
    "3": {"long_records": "drop"},
}
_FIRST_KEY_COUNTS = {
    **{"run": 11, "model": 23, "tokenizer": 5, "data": 15, "train": 12, "optimizer": 11, "distill": 3, "eval": 3},
    **{"checkpoint": 4, "mesh": 3, "distributed": 4, "lora": 3, "streaming": 6},
}
"""How many of each section's fields version 1 had."""
# What the presets of release 0.1.0 said where today's differ. Today's preset must spell out each of these keys.
_FIRST_PRESETS = {
    "shakespeare_cpu": "optimizer.name=muon optimizer.beta1=0.9 model.quantizer=absmean",
    "shakespeare_gpu": "train.steps=5000 model.dropout=0.2",
    "bitnet_135m": "optimizer.name=adamw optimizer.lr=3e-3 optimizer.schedule=cosine model.quantizer=absmean",
    "bitnet_2b4t": "optimizer.lr=1.2e-3",
    "smollm2_ternary": "model.scale_group=null train.convert=false train.ramp_steps=1000",
}
# What the larger presets said before they followed the scaling rules.
_UNSCALED_PRESETS = {
    "bitnet_135m": "optimizer.lr=6e-3 optimizer.adamw_lr=null optimizer.weight_decay=0.1 train.float_steps=0 "
    "train.ramp_steps=0",
    "bitnet_2b4t": "optimizer.lr=2.4e-3",
}
_TUNED_SINCE_0_2 = "lr", "adamw_lr", "schedule", "warmup_steps", "decay_fraction", "final_lr_fraction", "weight_decay"
_ABLATION_MARKS = "legacy_split", "legacy_packing", "legacy_tuning", "legacy_rates"


def upgrade_config(content: dict[str, Any], version: str) -> dict[str, Any]:
    """A run writes every key, so one that it lacks came later. A file written by hand gets today's default."""
    if isinstance(data := content.get("data"), dict) and "max_record_bytes" in data:
        return content | {"data": _DATA_OF_VERSION.get(version, {}) | data}
    return content


def begun_with(config: Any, saved: Any) -> list[str]:
    """The overrides with which a user's `config` means what it did when an earlier release began the run `saved`."""
    data = [f"data.{key}={value}" for key, value in _DATA_OF_VERSION["1"].items() if getattr(saved.data, key) == value]
    return data + _preset_values(config, _FIRST_PRESETS) * (saved.data.holdout == "legacy")


def ablation_marks(marker: dict[str, Any] | None) -> dict[str, bool]:
    """Which of today's defaults an ablation began without. `marker` is its ablation.json, if it has begun."""
    return {key: marker is not None and marker.get(key, True) for key in _ABLATION_MARKS}


def ablation_overrides(marks: dict[str, bool], config: Any) -> list[str]:
    """The runs that are still to come need the same text, batches, presets and learning rates as the finished ones."""
    unscaled = _preset_values(config, _UNSCALED_PRESETS) * (marks["legacy_rates"] and not config.run.branch_from)
    if not marks["legacy_tuning"]:
        return unscaled
    tuned = _TUNED_SINCE_0_2 if config.model.init_from and not config.run.branch_from else ()
    overrides = [f"optimizer.{name}={json.dumps(getattr(config.optimizer, name))}" for name in tuned] + unscaled
    overrides += ["data.long_records=drop", *["data.packing=legacy"] * marks["legacy_packing"]]
    return (
        overrides
        + ["data.holdout=legacy", "data.packing=legacy", *_preset_values(config, _FIRST_PRESETS)]
        * marks["legacy_split"]
    )


def _preset_values(config: Any, presets: dict[str, str]) -> list[str]:
    first = ((key, presets.get(preset, "").split()) for key, _, preset in config.from_presets)
    return [text for key, texts in first for text in texts if text.startswith(f"{key}=")]


def without_later_defaults(text: str, default_text: str) -> str:
    """What version 1 wrote for a config, plus any later setting that makes a difference."""
    later = {f"{key}: {value}" for key, value in _DATA_OF_VERSION["1"].items()}
    for section, body in re.findall(r"^(\w+):\n((?:  .*\n)+)", default_text, re.MULTILINE):
        lines = re.findall(r"^  (\w.*)", body, re.MULTILINE)[_FIRST_KEY_COUNTS.get(section, 0) :]
        later |= {line for line in lines if line.partition(":")[0] not in _DATA_OF_VERSION["1"]}
        later |= set() if section in _FIRST_KEY_COUNTS else {f"{section}:"}
    lines = re.sub(r"format_version: \d+", "format_version: 1", text, count=1).splitlines(True)
    return "".join(line for line in lines if line.strip() not in later)


def later_settings(model: Any) -> dict[str, Any]:
    """Of a ModelConfig: the fields from after version 1 that aren't at their defaults. Fingerprints name only these."""
    later = [*vars(model)][_FIRST_KEY_COUNTS["model"] :]
    return {name: value for name, value in model.changed_settings.items() if name in later}


def stamped_text(described: Any, files: object) -> str:
    """What a model's stamp hashes. Layer stores are named after the stamp, so a new field must leave it alone."""
    model = getattr(described, "config", described)
    shown = dict(itertools.islice(vars(model).items(), _FIRST_KEY_COUNTS["model"])) | later_settings(model)
    fields = ", ".join(f"{name}={value!a}" for name, value in shown.items())
    return ascii((described, files)).replace(ascii(model), f"ModelConfig({fields})", 1)
