"""Carrying some text through the float model and its ternary copy side by side, and making each block in turn."""

import dataclasses
import hashlib
import itertools
import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends import routes
from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Setting, choose_compute
from bitnet_jax.backends.grid import check_quantization
from bitnet_jax.backends.tensors import outer_tensors, projection_shapes
from bitnet_jax.config import ModelConfig
from bitnet_jax.config.checks import check_model
from bitnet_jax.config.conversion import ConversionSettings
from bitnet_jax.conversion.blocks import BlockRunner, BlockWeights, OuterWeights
from bitnet_jax.conversion.fitting import fit_block
from bitnet_jax.conversion.rounding import Rounded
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
BATCH_TOKENS = 1024
_HELD_OUT_BATCHES = 4


class Calibration(NamedTuple):
    fitted: list[Batch]
    held_out: list[Batch]

    @property
    def digest(self) -> str:
        rows = np.stack([batch.tokens for batch in self.fitted])
        return hashlib.sha256(f"{rows.shape}".encode() + rows.tobytes()).hexdigest()


class Converted(NamedTuple):
    model: StoredModel
    loss_before: float
    loss_after: float
    held_out_tokens: int


def draw_calibration(corpus: Corpus, model: ModelConfig, settings: ConversionSettings, tokens: int) -> Calibration:
    """Rows from random places, so that a long text counts with more than its start."""
    context, eos_id = settings.context_for(model), corpus.tokenizer.eos_id
    rows, validation = max(BATCH_TOKENS // context, 1), max(corpus.validation.values(), key=len)
    wanted, available = -(-tokens // (rows * context)), (corpus.train_tokens - 1) // (rows * context)
    if not available or len(validation) < 2:
        raise InputError(
            f"The text has {corpus.train_tokens:,} tokens to fit to and {len(validation):,} held out. A conversion "
            f"needs more than {rows * context:,}, and some held out. Add text."
        )
    if available < wanted and settings.minutes == 0:
        log.warning(f"The text has only {corpus.train_tokens:,} tokens to fit to. More would give a better model.")

    def batch_of(rows: np.ndarray) -> Batch:
        batch = as_batch(rows, None)
        return batch._replace(document_starts=starts_of((batch.tokens == eos_id) & model.document_mask))

    shuffled = training_rows(corpus, context, rows, settings.seed)
    held_out = itertools.islice(padded_batches(evaluation_rows(validation, context), context, rows), _HELD_OUT_BATCHES)
    return Calibration([batch_of(shuffled[step]) for step in range(min(wanted, available))], [*map(batch_of, held_out)])


def ternary_config(source: StoredModel, scale_group: int | None) -> ModelConfig:
    """With no `scale_group`, each output has one scale."""
    if source.config.weights != "float":
        raise InputError(f"{source.origin} is already quantized. Name a model with float weights.")
    config = dataclasses.replace(source.config, weights="ternary", per_channel=not scale_group, scale_group=scale_group)
    check_model(config)
    check_quantization(config)
    routes.check_layerwise(config)
    others = [name for name, shape in projection_shapes(config).items() if len(shape) > 2 and not config.experts]
    if others := others + [each.name for each in outer_tensors(config, 1, "float") if each.name != "final_norm"]:
        raise InputError(
            f"A conversion can't fit {', '.join(others)}. Use train.ramp_steps instead, or undo that edit."
        )
    return config


@contextmanager
def converted(
    source: StoredModel, config: ModelConfig, text: Calibration, steps: int, folder: Path
) -> Iterator[Converted]:
    """The block-wise fit alone. Its blocks lie in `folder` until this one ends."""
    with working_in(
        folder, {"model": source.stamp, "text": text.digest, "steps": steps, "scales": config.scale_group}
    ) as work:
        yield fit_blocks(source, config, text, steps, work)


def held_out_loss(model: StoredModel, batches: list[Batch]) -> float:
    runner, outer = block_runner(model.config, model.vocab_size, batches[0]), OuterWeights.of(model)
    states = [runner.embed(outer, batch) for batch in batches]
    for layer in range(model.config.layers):
        weights, at = BlockWeights.of(model, layer), layer_at(model.config, layer)
        rounded = {name: Rounded(*map(jnp.float32, model.projection(layer, name).frozen)) for name in weights.matrices}
        states = [runner(weights._replace(matrices=rounded), hidden._replace(layer=at)) for hidden in states]
    return runner.loss(outer, states, batches)


def storable_scales(scale_GO: jax.Array) -> jax.Array:
    """`load` holds scales in bfloat16, and with those every format is exact."""
    return jnp.float32(jnp.bfloat16(jnp.maximum(scale_GO, _SMALLEST_SCALE)))


def block_runner(config: ModelConfig, vocab_size: int, batch: Batch) -> BlockRunner:
    """The batches say where documents start, if anywhere."""
    rows, context = batch.inputs[0].shape
    config = dataclasses.replace(config, context=context, document_mask=True)
    return BlockRunner(
        attach(config, vocab_size, choose_compute(config, "auto", Setting(jax.local_devices()[:1], rows)))
    )


def fit_blocks(
    source: StoredModel,
    config: ModelConfig,
    text: Calibration,
    steps: int,
    work: WorkFolder,
    wide: Collection[str] = (),
) -> Converted:
    runner, tokens = (
        block_runner(config, source.vocab_size, text.fitted[0]),
        sum(each.inputs[0].size for each in text.fitted),
    )
    log.info(f"Fitting the blocks on {describe_devices(jax.local_devices()[:1])}, with {tokens:,} tokens.")
    if all(map(work.has, range(config.layers))):  # Only the losses are missing.
        text = text._replace(fitted=[])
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
            weights, targets = fit_block(runner, floats, ours, theirs, wide)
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
    losses = runner.loss(outer, their_held, text.held_out), runner.loss(tuned, our_held, text.held_out)
    return Converted(
        _as_stored(source, config, work), *losses, sum(int((each.targets[1] > 0).sum()) for each in text.held_out)
    )


def _as_arrays(layer: int, weights: BlockWeights) -> Arrays:
    if not all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(weights)):
        raise BitnetError(f"Block {layer + 1} gave NaN or infinity. Check that the float model works on this text.")
    arrays = dict(weights.gains)
    for name, matrix in weights.matrices.items():
        arrays[f"{name}.codes"] = matrix.codes_IO.astype(jnp.int8)
        arrays[f"{name}.scale"] = storable_scales(matrix.scale_GO)  # Now, so that the later blocks make up for it.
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
