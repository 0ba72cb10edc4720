"""`export`: check that the target runs the model, write it, read it back, and only then put it in place."""

import dataclasses
import logging
import os
from pathlib import Path

import jax
import numpy as np

from bitnet_jax.config.schema import EXPORT_FORMATS
from bitnet_jax.errors import BitnetError, InputError
from bitnet_jax.formats.exporting import target
from bitnet_jax.formats.exporting.comparing import ROUNDING, first_difference
from bitnet_jax.formats.exporting.destination import checked_destination, writing_export
from bitnet_jax.formats.exporting.limits import check_exportable
from bitnet_jax.formats.gguf.types import TERNARY_TYPES
from bitnet_jax.formats.gguf.writer import write_gguf_model
from bitnet_jax.formats.hf.config import fits_bitlinear
from bitnet_jax.formats.hf.peft import with_peft_adapters, write_peft
from bitnet_jax.formats.hf.writer import write_transformers
from bitnet_jax.formats.latent_floats import LATENT_PREFIX
from bitnet_jax.formats.names import unnamed_tensors
from bitnet_jax.formats.opening import Name, open_file, open_model
from bitnet_jax.lora.merging import merged
from bitnet_jax.quant.grid import TERNARY, grid_of
from bitnet_jax.system.devices import explain_out_of_memory
from bitnet_jax.weights.stored import StoredModel

log = logging.getLogger(__name__)


def export(
    model: str | os.PathLike[str] | StoredModel,
    format: str,
    output: str | os.PathLike[str],
    checkpoint: str | int = "best",
    *,
    ternary_type: str | None = None,
    embedding_type: str | None = None,
    base: str | os.PathLike[str] | None = None,
    merge: bool = False,
) -> Path:
    """Write a model as "hf" (packed), "hf-latent" (trainable in transformers) or "gguf", and return its path.

    LoRA adapters are written as "peft". With `merge` they go into their `base`, which is lossy if that is ternary.

    For GGUF, `ternary_type` is TQ2_0 (the default), TQ1_0, Q2_0, Q4_0, or I2_S for bitnet.cpp. `embedding_type`, which
    an untied head shares, is F16, BF16, F32 or Q8_0. By default it is F16, and ternary tables stay packed.
    A StoredModel is read a tensor at a time, twice: to write and to compare.
    """
    if format not in EXPORT_FORMATS:
        raise InputError(f"format must be one of {', '.join(EXPORT_FORMATS)}, not {format!r}.")
    ternary_type = _gguf_option("ternary", ternary_type, TERNARY_TYPES, format)
    embedding_type = _gguf_option("embedding", embedding_type, tuple(ROUNDING), format)
    path = checked_destination(output, is_folder=format != "gguf")
    with explain_out_of_memory("Export the model on a machine with more."):
        source = _source(model, checkpoint, base, path)
        config = source.config
        _check_adapters(source, format, merge, path)
        check_exportable(config, source.tokenizer, format, ternary_type)
        if format == "peft":
            _export_adapters(source, path)
            return path
        longest = dataclasses.replace(config, context=source.longest_context)
        source = dataclasses.replace(merged(source) if merge else source, config=longest)
        if ternary_type and config.weights == "float":
            raise InputError("A ternary type has no effect on a model with float weights. Leave it out.")
        if ternary_type and not (grid := grid_of(config)).within(TERNARY):
            raise InputError(f"A ternary type has no effect on a model with {grid}. Leave it out.")
        if embedding_type == "Q8_0" and config.width % 32:
            raise InputError(f"Q8_0 needs a width that is a multiple of 32, not {config.width}. Use F16.")
        if config.document_mask:
            log.warning("Other programs have no model.document_mask, so give them one document at a time.")
        if source.tokenizer.kind == "char":
            outcome = "llama.cpp aborts on" if format == "gguf" else "transformers drops"
            log.warning("%s any character that this char tokenizer doesn't know.", outcome)
        if format == "hf" and config.weights == "ternary" and config.activation_bits and not fits_bitlinear(config):
            log.info("transformers can't pack this model, so it gets codes times scales, and float activations.")
        with writing_export(path) as partial:
            if format == "gguf":
                types = embedding_type or "F16", "F16"
                write_gguf_model(source, partial, path.stem, ternary_type or "TQ2_0", embedding_type)
            else:
                types = "F32", "F32"
                write_transformers(source, partial, packed=format == "hf" and fits_bitlinear(config))
            _verify(source, partial, *types)
    return path


def _gguf_option(name: str, value: str | None, choices: tuple[str, ...], format: str) -> str | None:
    if value is None:
        return None
    if format != "gguf":
        raise InputError(f"The {name} type is for gguf, and has no effect on {format}. Leave it out.")
    if str(value).upper() not in choices:
        raise InputError(f"The {name} type must be one of {', '.join(choices)}, not {value!r}.")
    return value.upper()


def _check_adapters(source: StoredModel, format: str, merge: bool, path: Path) -> None:
    if (
        source.adapters
        and (base := Path(source.adapters.base.origin.removeprefix(LATENT_PREFIX))).is_absolute()
        and base.is_relative_to(path)
    ):
        raise InputError(f"{path} holds the adapters' base, which they can't do without. Name another path.")
    if source.adapters is None and (merge or format == "peft"):
        raise InputError(f"{source.origin} has no adapters to {'merge' if merge else 'export'}. Name a LoRA run.")
    if merge and format == "peft":
        raise InputError("peft keeps the adapters apart. Leave out --merge, or choose another format.")
    if source.adapters and not (merge or format == "peft"):
        if source.config.weights == "float":
            raise InputError(f"{source.origin} has LoRA adapters. Add --merge, or export them with --format peft.")
        raise InputError(
            f"{source.origin} has LoRA adapters, and merging them into ternary weights is lossy. Export them with "
            f"--format peft, and their base ({source.adapters.base.origin}) as hf. To merge anyway, add --merge."
        )
    if source.adapters:
        target.check_adapters()
        if added := set(source.adapters.lora.targets) & set(unnamed_tensors(source.config)):
            raise InputError(f"No other program has the projection {min(added)}. Load the run with bitnet_jax.")


def _export_adapters(source: StoredModel, path: Path) -> None:
    assert source.adapters
    try:
        check_exportable(source.config, source.tokenizer, "hf")
    except InputError as error:
        log.warning("Only bitnet_jax will run these adapters as they were trained. %s", error)
    with writing_export(path) as partial:
        write_peft(source, partial)
        copy = with_peft_adapters(source, partial, source.adapters.base).adapters
        if not (copy and jax.tree.all(jax.tree.map(np.array_equal, source.adapters.params, copy.params))):
            raise BitnetError("Read back, the adapters differ from their source, so the export was discarded.")


def _source(model: Name | StoredModel, checkpoint: str | int, base: Name | None, path: Path) -> StoredModel:
    if isinstance(model, StoredModel):
        if checkpoint != "best" or base is not None:
            raise InputError("A StoredModel has no checkpoints or base to choose. Leave out checkpoint and base.")
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"Expected a model's path or name, not {type(model).__name__}. Pass what `load` takes.")
    if Path(os.fspath(model).removeprefix(LATENT_PREFIX)).expanduser().resolve() == path:
        raise InputError(f"{path} is the model itself, and an export may hold less than it does. Name another path.")
    return open_model(model, checkpoint, base)


def _verify(source: StoredModel, partial: Path, table_type: str, weight_type: str) -> None:
    try:
        difference = first_difference(source, open_file(partial, str(partial)), table_type, weight_type)
    except InputError as error:
        raise BitnetError(f"The export can't be read back, so it was discarded. {error}") from error
    if difference:
        raise BitnetError(f"Read back, the export differs from its source in {difference}, so it was discarded.")
