"""The MODEL `latent:NAME`: a float checkpoint that holds a ternary model's latent weights, and doesn't say so."""

import dataclasses
import hashlib
import logging
import re
from pathlib import Path

from bitnet_jax.errors import InputError
from bitnet_jax.formats.hf.reader import CONFIG_FILE
from bitnet_jax.formats.tensor_files import read_json
from bitnet_jax.quant import Quantizer
from bitnet_jax.weights.latent import effective_weights, from_latent
from bitnet_jax.weights.stored import Projection, StoredModel

log = logging.getLogger(__name__)

LATENT_PREFIX = "latent:"
_FALCON_E = re.compile(r"\b(falcon-e|prequantized)\b", re.IGNORECASE)


def as_latent(floats: StoredModel, name: str) -> StoredModel:
    """Quantized as BitNet b1.58 is. `name` is the model's, without the prefix."""
    if floats.config.weights != "float":
        raise InputError(f"{name} already loads as ternary. Leave out {LATENT_PREFIX}")

    def projection(layer: int, which: str) -> Projection:
        return from_latent(effective_weights(floats.projection(layer, which)), Quantizer())

    path = Path(name).expanduser()
    return dataclasses.replace(
        floats,
        origin=LATENT_PREFIX + (str(path.resolve()) if path.exists() else name),  # Adapters find their base by it.
        config=dataclasses.replace(floats.config, weights="ternary"),
        projection=projection,
        stamp=hashlib.sha256(f"{LATENT_PREFIX}{floats.stamp}".encode()).hexdigest(),
    )


def warn_if_latent(stored: StoredModel, path: Path, name: str) -> None:
    if stored.config.weights != "float":
        return
    content = read_json(path / CONFIG_FILE) if path.is_dir() else {}
    if content.get("is_bitnet_config") or _FALCON_E.search(f"{name} {content.get('_name_or_path')}"):
        log.warning(
            "%s seems to hold latent weights, as Falcon-E's revision prequantized does. As a float model, those write "
            "gibberish. To make them ternary, name it %s.",
            name,
            LATENT_PREFIX + name,
        )
