"""Another model that a run needs as it was when the run began: its teacher, its reference or LoRA's base."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bitnet_jax.backends.tensors import block_tensors, outer_tensors
from bitnet_jax.errors import InputError, StorageError
from bitnet_jax.formats.opening import find_pinned, open_model
from bitnet_jax.migrations.records import earlier_readings
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.manifest import CheckpointFolder
from bitnet_jax.system.storage import Location
from bitnet_jax.weights.stored import StoredModel, row_ranges

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dependency:
    key: str
    name: str
    role: str
    prepare: Callable[[StoredModel], StoredModel] = lambda stored: stored

    def open(self, fingerprint: str | None) -> StoredModel:
        """With a `fingerprint`, only that model will do. It may be a pinned checkpoint of a run that has gone on."""

        def matching(stored: StoredModel) -> StoredModel | None:
            forms = map(self.prepare, earlier_readings(stored))
            return next((each for each in forms if fingerprint_of(each) == fingerprint), None)

        try:
            stored = (fingerprint and find_pinned(self.name, lambda each: bool(matching(each)))) or open_model(
                self.name
            )
        except InputError as error:
            need = f" The run needs its {self.role} to go on, so restore it there." * bool(fingerprint)
            raise InputError(f"{self.key}: {error}{need}") from error
        if found := matching(stored) if fingerprint else self.prepare(stored):
            return found
        raise InputError(
            f"{self.key}: {self.name} isn't the {self.role} that this run began with: its weights or settings differ. "
            "Nothing was changed. Restore it, or set run.dir to start a new run."
        )


def pin(stored: StoredModel, role: str) -> None:
    """If it is a run's checkpoint, keep it from being pruned when that run goes on."""
    if stored.checkpoint is None:
        return
    try:
        CheckpointFolder(RunFolder(Location(stored.origin)).checkpoints).pin(stored.checkpoint, f"It is {role}.")
    except StorageError:
        log.warning("%s can't be written to, so extending it may delete %s. Export it first.", stored.origin, role)


def fingerprint_of(stored: StoredModel) -> str:
    """The same wherever the model lies. Settings at their defaults are left out, so that new ones change nothing."""
    config = stored.config
    digest = hashlib.sha256(json.dumps(config.changed_settings, sort_keys=True, default=str).encode())

    def add(arrays: Any) -> None:
        for array in jax.tree.leaves(arrays):
            digest.update(np.ascontiguousarray(array).data)

    for tensor in outer_tensors(config, stored.vocab_size, "table"):
        for rows in row_ranges(stored.vocab_size):
            add(stored.table(tensor.name, rows))
    add([stored.gain(None, tensor.name) for tensor in outer_tensors(config, stored.vocab_size, "float")])
    for layer in range(config.layers):
        add([stored.gain(layer, tensor.name) for tensor in block_tensors(config, "float", layer)])
        for tensor in block_tensors(config, "projection", layer):
            latent, rounded = stored.projection(layer, tensor.name)
            add(rounded if latent is None else latent)  # Another machine may round a few weights the other way.
    if stored.adapters:
        add((stored.adapters.params, np.float32(stored.adapters.lora.scale)))
    return digest.hexdigest()
