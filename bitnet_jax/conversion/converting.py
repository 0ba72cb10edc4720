"""`convert`: carry some text through the float model and its ternary copy side by side, making each block in turn."""

import dataclasses
import hashlib
import logging
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.config import DataConfig, ModelConfig
from bitnet_jax.config.conversion import USUAL_CONTEXT, USUAL_GROUP, ConversionSettings
from bitnet_jax.config.fields import build
from bitnet_jax.config.schema import check_model
from bitnet_jax.conversion.blocks import BlockRunner, BlockWeights
from bitnet_jax.conversion.calibration import Calibration, read_calibration
from bitnet_jax.conversion.ends import Ends
from bitnet_jax.conversion.fitting import fit_block
from bitnet_jax.conversion.rounding import Rounded, codes_of
from bitnet_jax.conversion.tuning import relative_error, tune_block, tune_last_block
from bitnet_jax.conversion.work import Arrays, WorkFolder, working_beside
from bitnet_jax.data import check_sources
from bitnet_jax.errors import BitnetError, InputError
from bitnet_jax.formats import StoredModel, export, open_model
from bitnet_jax.formats.exporting.destination import checked_destination
from bitnet_jax.formats.exporting.limits import check_exportable
from bitnet_jax.ops.choosing import Setting, choose_compute
from bitnet_jax.system.compile_cache import caching_compiles
from bitnet_jax.system.console import console_logging
from bitnet_jax.system.devices import describe_devices, explain_out_of_memory
from bitnet_jax.system.signals import stopping_on_signals
from bitnet_jax.weights.latent import from_codes

log = logging.getLogger(__name__)

Name = str | os.PathLike[str]

_SMALLEST_SCALE = 2.0**-16  # Below it, GGUF's float16 has too few digits.


@dataclass(frozen=True)
class ConversionResult:
    path: Path
    loss_before: float
    loss_after: float
    """Both are in nats, on text that was held out."""
    held_out_tokens: int


@stopping_on_signals()
def convert(
    model: Name,
    data: Name | Sequence[Name],
    output: Name,
    checkpoint: str | int = "best",
    *,
    reading: DataConfig | None = None,
    **options: int | None,
) -> ConversionResult:
    """Make a float model ternary, fitted to the text in `data`. Called again after a stop, it resumes.

    `output` becomes a transformers folder, or a GGUF file if it ends in .gguf. `reading` says how the files are read,
    and `options` are the fields of `ConversionSettings`.
    """
    settings, format = (
        build(ConversionSettings, options),
        "gguf" if os.fspath(output).lower().endswith(".gguf") else "hf",
    )
    files = tuple(os.fspath(file) for file in ([data] if isinstance(data, str | os.PathLike) else data))
    reading = dataclasses.replace(reading or DataConfig(), train=files)
    check_sources(reading)
    path = checked_destination(output, is_folder=format == "hf")
    if Path(model).expanduser().resolve() == path:
        raise InputError(f"{path} is the float model itself, which would be lost. Name another output.")
    with console_logging(), explain_out_of_memory("Fewer --tokens need less."), caching_compiles():
        source = open_model(model, checkpoint)
        config = _ternary_config(source, settings)
        check_exportable(config, source.tokenizer, format)
        context = settings.context or min(USUAL_CONTEXT, config.context)
        text = read_calibration(reading, source.tokenizer, settings.tokens, context, settings.seed)
        rows = hashlib.sha256(b"".join(batch.tokens.tobytes() for batch in text.fitted)).hexdigest()
        with working_beside(path, {"model": source.stamp, "text": rows, **dataclasses.asdict(settings)}) as work:
            losses = _convert_blocks(source, dataclasses.replace(config, context=context), text, settings.steps, work)
            export(_as_stored(source, config, work), format, path)
    return ConversionResult(path, *losses, int(sum(batch.targets[1].sum() for batch in text.held_out)))


def _ternary_config(source: StoredModel, settings: ConversionSettings) -> ModelConfig:
    config, group = source.config, settings.scale_group
    if config.weights != "float":
        raise InputError(f"{source.origin} is already quantized. Name a model with float weights.")
    if (settings.context or 0) > config.context:
        raise InputError(f"--context is {settings.context}, and the model's is only {config.context}. Lower it.")
    if group is None:
        group = math.gcd(USUAL_GROUP, config.width, config.ffn)
        group = group if group >= 16 else 0  # The fast kernels take no smaller one.
    config = dataclasses.replace(config, weights="ternary", per_channel=group <= 0, scale_group=group or None)
    check_model(config)
    return config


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
                weights, gain_D = tune_last_block(runner, weights, ends, ours, targets, steps)
                weights = weights._replace(gains=weights.gains | {"final_norm": gain_D})
            work.save(layer, _as_arrays(layer, weights))
        weights = _read_block(work, layer, floats)  # From the file either way, so that a resume changes nothing.
        ours, our_held = ([runner(weights, hidden) for hidden in part] for part in (ours, our_held))
        theirs, their_held = targets, [runner(floats, hidden) for hidden in their_held]
        error = float(np.mean([relative_error(*pair) for pair in zip(our_held, their_held, strict=True)]))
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
