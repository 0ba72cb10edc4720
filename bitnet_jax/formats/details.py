"""The JSON that an export adds for bitnet_jax, with the settings that the target format has no field for."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from bitnet_jax.backends.grid import FOUR_BITS, TERNARY, Grid, grid_of
from bitnet_jax.config import DataConfig, ModelConfig
from bitnet_jax.config.data import READING_KEYS
from bitnet_jax.config.fields import build
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.errors import check_format_version
from bitnet_jax.formats.tensor_files import damaged
from bitnet_jax.migrations.records import upgrade_export_details
from bitnet_jax.weights.stored import StoredModel

FORMAT_VERSION = 5
"""2 added "quantization", 3 its "activation_bits", 4 the conventions below, and 5 a rotation. A model is written in the
first version that can describe it."""
_LATER_CONVENTIONS = ("sampling", "untrained_end")

# An export loads without its quantizer's code, so it names a shipped one that has room for its codes.
_STAND_INS = {"absmean": TERNARY, "two_bit": Grid(-2, 1), "four_bit": FOUR_BITS}
_QUANTIZATION = ("quantizer", "per_channel", "scale_group", "float_layers", "float_projections", "activation_bits")


class ExportDetails(NamedTuple):
    weights: str
    document_mask: bool
    reading: DataConfig
    conventions: Conventions
    quantization: Mapping[str, Any] = {}
    """Settings of ModelConfig."""


def describe(model: StoredModel) -> dict[str, Any]:
    quantization = _quantization(model.config) if model.config.weights == "ternary" else {}
    conventions = conventions_to_json(model.conventions)
    version = 3 if "activation_bits" in quantization else 2 if quantization else 1
    version = 5 if model.config.rotation else 4 if conventions.keys() & _LATER_CONVENTIONS else version
    return {
        "format_version": version,
        **({"quantization": quantization} if quantization else {}),
        "weights": model.config.weights,
        "document_mask": model.config.document_mask,
        # Exports get published, so nothing that names a path is among these.
        "reading": {key: getattr(model.reading, key) for key in READING_KEYS},
        "packing": model.reading.packing,
        "conventions": conventions,
    }


def _quantization(config: ModelConfig) -> dict[str, Any]:
    grid = grid_of(config)
    settings = {name: getattr(config, name) for name in _QUANTIZATION} | {
        "quantizer": next((name for name, room in _STAND_INS.items() if grid.within(room)), "eight_bit")
    }
    return {name: value for name, value in settings.items() if value != getattr(ModelConfig, name)}


def read_details(content: Mapping[str, Any], origin: str) -> ExportDetails:
    check_format_version(content.get("format_version"), FORMAT_VERSION, origin)
    try:
        reading = build(DataConfig, content["reading"] | {"packing": upgrade_export_details(content)["packing"]})
        conventions = conventions_from_json(content["conventions"])
        typed = build(ModelConfig, content.get("quantization", {}), f"{origin}: ")
        quantization = {name: getattr(typed, name) for name in _QUANTIZATION} if "quantization" in content else {}
        return ExportDetails(content["weights"], content["document_mask"], reading, conventions, quantization)
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(origin, f"its description is incomplete ({error})") from error


def conventions_to_json(conventions: Conventions) -> dict[str, Any]:
    content = dataclasses.asdict(conventions) | {"stop_ids": sorted(conventions.stop_ids)}
    return {key: value for key, value in content.items() if key not in _LATER_CONVENTIONS or value not in (None, {})}


def conventions_from_json(content: Mapping[str, Any]) -> Conventions:
    return dataclasses.replace(Conventions(**content), stop_ids=frozenset(content.get("stop_ids", ())))
