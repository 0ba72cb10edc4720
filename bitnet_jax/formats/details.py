"""The JSON that an export adds for bitnet_jax, with the settings that the target format has no field for."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from bitnet_jax.config import DataConfig
from bitnet_jax.config.data import READING_KEYS
from bitnet_jax.config.fields import build
from bitnet_jax.errors import check_format_version
from bitnet_jax.formats.tensor_files import damaged
from bitnet_jax.weights.stored import Conventions, StoredModel

FORMAT_VERSION = 1


class ExportDetails(NamedTuple):
    weights: str
    document_mask: bool
    reading: DataConfig
    conventions: Conventions


def describe(model: StoredModel) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "weights": model.config.weights,
        "document_mask": model.config.document_mask,
        # Exports get published, so nothing that names a path is among these.
        "reading": {key: getattr(model.reading, key) for key in READING_KEYS},
        "conventions": conventions_to_json(model.conventions),
    }


def read_details(content: Mapping[str, Any], origin: str) -> ExportDetails:
    check_format_version(content.get("format_version"), FORMAT_VERSION, origin)
    try:
        reading, conventions = build(DataConfig, content["reading"]), conventions_from_json(content["conventions"])
        return ExportDetails(content["weights"], content["document_mask"], reading, conventions)
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(origin, f"its description is incomplete ({error})") from error


def conventions_to_json(conventions: Conventions) -> dict[str, Any]:
    return dataclasses.asdict(conventions) | {"stop_ids": sorted(conventions.stop_ids)}


def conventions_from_json(content: Mapping[str, Any]) -> Conventions:
    return dataclasses.replace(Conventions(**content), stop_ids=frozenset(content.get("stop_ids", ())))
