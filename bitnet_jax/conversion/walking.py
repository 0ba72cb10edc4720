"""Carrying some text through the float model and its ternary copy side by side, and making each block in turn."""

import dataclasses
import hashlib
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.checks import check_model
from bitnet_jax.conversion.blocks import BlockRunner, BlockWeights
from bitnet_jax.conversion.calibration import Calibration
from bitnet_jax.conversion.ends import Ends
from bitnet_jax.conversion.fitting import fit_block
from bitnet_jax.conversion.rounding import Rounded, codes_of
from bitnet_jax.conversion.tuning import median_error, tune_block, tune_last_block
from bitnet_jax.conversion.work import Arrays, WorkFolder, working_in
from bitnet_jax.errors import BitnetError, InputError
from bitnet_jax.formats import StoredModel
from bitnet_jax.ops.choosing import Setting, choose_compute
from bitnet_jax.system.devices import describe_devices
from bitnet_jax.weights.latent import from_codes

log = logging.getLogger(__name__)

_SMALLEST_SCALE = 2.0**-16  # Below it, GGUF's float16 has too few digits.


def ternary_config(source: StoredModel, scale_group: int | None) -> ModelConfig:
    """With no `scale_group`, each output has one scale."""
    if source.config.weights != "float":
        raise InputError(f"{source.origin} is already quantized. Name a model with float weights.")
    config = dataclasses.replace(source.config, weights="ternary", per_channel=not scale_group, scale_group=scale_group)
    check_model(config)
    return config


@contextmanager
def converted(
    source: StoredModel, config: ModelConfig, text: Calibration, steps: int, folder: Path
) -> Iterator[tuple[StoredModel, float, float]]:
    """The ternary model, and the held-out loss before and after. Its blocks lie in `folder` until this one ends."""
    rows = np.stack([batch.tokens for batch in text.fitted])
    digest = hashlib.sha256(f"{rows.shape}".encode() + rows.tobytes()).hexdigest()
    with working_in(
        folder, {"model": source.stamp, "text": digest, "steps": steps, "scales": config.scale_group}
    ) as work:
        losses = _convert_blocks(source, dataclasses.replace(config, context=rows.shape[-1] - 1), text, steps, work)
        yield _as_stored(source, config, work), *losses


def _convert_blocks(
    source: StoredModel, config: ModelConfig, text: Calibration, steps: int, work: WorkFolder
) -> tuple[float, float]:
    """Returns the held-out loss of the float model and of the ternary one."""
    device, shape = jax.local_devices()[0], text.fitted[0].inputs[0].shape
    runner = BlockRunner(config, choose_compute(config, "auto", Setting([device], shape[0])))
    log.info(f"Converting on {describe_devices([device])}, with {len(text.fitted) * math.prod(shape):,} tokens.")
    ends = Ends.of(source)
    ours, our_held = ([ends.embed(batch) for batch in part] for part in text)
    theirs, their_held, seconds = ours, our_held, []
    for layer in range(config.layers):
        began, floats, is_done = time.monotonic(), BlockWeights.of(source, layer), work.has(layer)
        if is_done:
            targets = [runner(floats, hidden) for hidden in theirs]
        else:
            weights, targets = fit_block(runner, floats, ours, theirs)
            weights = tune_block(runner, weights, ours, targets, steps)
            if layer == config.layers - 1:
                log.info("Tuning the last block toward the float model's predictions. That takes several blocks' time.")
                weights, gain_D = tune_last_block(runner, weights, ends, ours, targets, steps)
                weights = weights._replace(gains=weights.gains | {"final_norm": gain_D})
            work.save(layer, _as_arrays(layer, weights))
        weights = _read_block(work, layer, floats)  # From the file either way, so that a resume changes nothing.
        ours, our_held = ([runner(weights, hidden) for hidden in part] for part in (ours, our_held))
        theirs, their_held = targets, [runner(floats, hidden) for hidden in their_held]
        error = median_error(our_held, their_held)
        seconds += [] if is_done else [time.monotonic() - began]
        left = f"about {np.median(seconds or [0]) * (config.layers - layer - 1) / 60:.0f} min left"
        log.info(f"Block {layer + 1}/{config.layers}: error {error:.1%}, {'kept from before' if is_done else left}.")
    tuned = ends._replace(gain_D=jnp.asarray(work.read(config.layers - 1, "final_norm")))
    return ends.loss(runner, their_held, text.held_out), tuned.loss(runner, our_held, text.held_out)


def _as_arrays(layer: int, weights: BlockWeights) -> Arrays:
    if not all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(weights)):
        raise BitnetError(f"Block {layer + 1} gave NaN or infinity. Check that the float model works on this text.")
    arrays = dict(weights.gains)
    for name, (steps_IO, scale_GO) in weights.matrices.items():
        arrays[f"{name}.codes"] = codes_of(steps_IO).astype(jnp.int8)
        # `load` holds scales in bfloat16. Rounded now, the later blocks make up for it, and every format is exact.
        arrays[f"{name}.scale"] = jnp.float32(jnp.bfloat16(jnp.maximum(scale_GO, _SMALLEST_SCALE)))
    return jax.device_get(arrays)


def _read_block(work: WorkFolder, layer: int, like: BlockWeights) -> BlockWeights:
    def read(name: str) -> jax.Array:
        return jnp.asarray(work.read(layer, name), jnp.float32)

    matrices = {name: Rounded(read(f"{name}.codes"), read(f"{name}.scale")) for name in like.matrices}
    return BlockWeights({name: read(name) for name in like.gains}, matrices)


def _as_stored(source: StoredModel, config: ModelConfig, work: WorkFolder) -> StoredModel:
    return dataclasses.replace(
        source,
        config=config,
        gain=lambda layer, name: work.read(config.layers - 1 if layer is None else layer, name),
        projection=lambda layer, name: from_codes(work.read(layer, f"{name}.codes"), work.read(layer, f"{name}.scale")),
    )
