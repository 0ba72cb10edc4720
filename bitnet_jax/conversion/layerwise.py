"""Carrying some text through the float model and its ternary copy side by side, and making each block in turn."""

import dataclasses
import hashlib
import itertools
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends import routes
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Setting, choose_compute
from bitnet_jax.backends.tensors import outer_tensors, projection_shapes
from bitnet_jax.config import ModelConfig
from bitnet_jax.config.checks import check_model
from bitnet_jax.config.conversion import USUAL_CONTEXT, ConversionSettings
from bitnet_jax.conversion.blocks import BlockRunner, BlockWeights, OuterWeights
from bitnet_jax.conversion.fitting import STAGES, fit_block
from bitnet_jax.conversion.rounding import Rounded, codes_of
from bitnet_jax.conversion.tuning import median_error, tune_block, tune_last_block
from bitnet_jax.conversion.work import Arrays, WorkFolder, working_in
from bitnet_jax.core.model import layer_at
from bitnet_jax.core.objectives import Batch
from bitnet_jax.data.batch import as_batch, starts_of
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.pipeline import evaluation_rows, padded_batches, training_rows
from bitnet_jax.errors import BitnetError, InputError
from bitnet_jax.formats import StoredModel
from bitnet_jax.system.devices import describe_devices
from bitnet_jax.weights.latent import from_codes

log = logging.getLogger(__name__)

_SMALLEST_SCALE = 2.0**-16  # Below it, GGUF's float16 has too few digits.
_BATCH_TOKENS = 1024
_HELD_OUT_BATCHES = 4


class Calibration(NamedTuple):
    fitted: list[Batch]
    held_out: list[Batch]


def draw_calibration(corpus: Corpus, model: ModelConfig, settings: ConversionSettings) -> Calibration:
    """Rows from random places, so that a long text counts with more than its start."""
    context, eos_id = settings.context or min(USUAL_CONTEXT, model.context), corpus.tokenizer.eos_id
    rows, validation = max(_BATCH_TOKENS // context, 1), max(corpus.validation.values(), key=len)
    wanted, available = -(-settings.tokens // (rows * context)), (corpus.train_tokens - 1) // (rows * context)
    if not available or len(validation) < 2:
        raise InputError(
            f"The text has {corpus.train_tokens:,} tokens to fit to and {len(validation):,} held out. A conversion "
            f"needs more than {rows * context:,}, and some held out. Add text."
        )
    if available < wanted:
        log.warning(f"The text has only {corpus.train_tokens:,} tokens to fit to. More would give a better model.")

    def batch_of(rows: np.ndarray) -> Batch:
        batch = as_batch(rows, None)
        return batch._replace(document_starts=starts_of(batch.tokens == eos_id))

    shuffled = training_rows(corpus, context, rows, settings.seed)
    held_out = itertools.islice(padded_batches(evaluation_rows(validation, context), context, rows), _HELD_OUT_BATCHES)
    return Calibration([batch_of(shuffled[step]) for step in range(min(wanted, available))], [*map(batch_of, held_out)])


def ternary_config(source: StoredModel, scale_group: int | None) -> ModelConfig:
    """With no `scale_group`, each output has one scale."""
    if source.config.weights != "float":
        raise InputError(f"{source.origin} is already quantized. Name a model with float weights.")
    config = dataclasses.replace(source.config, weights="ternary", per_channel=not scale_group, scale_group=scale_group)
    check_model(config)
    routes.check_layerwise(config)
    fitted = {name for stage in STAGES for name in stage.names}
    others = [name for name, shape in projection_shapes(config).items() if name not in fitted or len(shape) > 2]
    if others := others + [each.name for each in outer_tensors(config, 1, "float") if each.name != "final_norm"]:
        raise InputError(
            f"A conversion can't fit {', '.join(others)}. Use train.ramp_steps instead, or undo that edit."
        )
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
    runner = BlockRunner(attach(config, source.vocab_size, choose_compute(config, "auto", Setting([device], shape[0]))))
    log.info(f"Converting on {describe_devices([device])}, with {len(text.fitted) * math.prod(shape):,} tokens.")
    outer = OuterWeights.of(source)
    ours, our_held = ([runner.embed(outer, batch) for batch in part] for part in text)
    theirs, their_held, seconds = ours, our_held, []
    for layer in range(config.layers):
        parts, at = (ours, our_held, theirs, their_held), layer_at(config, layer)
        ours, our_held, theirs, their_held = ([hidden._replace(layer=at) for hidden in part] for part in parts)
        began, floats, is_done = time.monotonic(), BlockWeights.of(source, layer), work.has(layer)
        if is_done:
            targets = [runner(floats, hidden) for hidden in theirs]
        else:
            weights, targets = fit_block(runner, floats, ours, theirs)
            weights = tune_block(runner, weights, ours, targets, steps)
            if layer == config.layers - 1:
                log.info("Tuning the last block toward the float model's predictions. That takes several blocks' time.")
                weights, gain_D = tune_last_block(runner, weights, outer, ours, targets, steps)
                weights = weights._replace(gains=weights.gains | {"final_norm": gain_D})
            work.save(layer, _as_arrays(layer, weights))
        weights = _read_block(work, layer, floats)  # From the file either way, so that a resume changes nothing.
        ours, our_held = ([runner(weights, hidden) for hidden in part] for part in (ours, our_held))
        theirs, their_held = targets, [runner(floats, hidden) for hidden in their_held]
        error = median_error(our_held, their_held)
        seconds += [] if is_done else [time.monotonic() - began]
        left = f"about {np.median(seconds or [0]) * (config.layers - layer - 1) / 60:.0f} min left"
        log.info(f"Block {layer + 1}/{config.layers}: error {error:.1%}, {'kept from before' if is_done else left}.")
    tuned = outer._replace(gain_D=jnp.asarray(work.read(config.layers - 1, "final_norm")))
    return runner.loss(outer, their_held, text.held_out), runner.loss(tuned, our_held, text.held_out)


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
