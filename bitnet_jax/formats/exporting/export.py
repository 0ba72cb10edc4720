"""`export`: check that the target runs the model, write it, read it back, and only then put it in place."""

import dataclasses
import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from bitnet_jax.backends.grid import TERNARY, grid_of
from bitnet_jax.backends.tensors import block_tensors, projection_shapes
from bitnet_jax.config.schema import ADAPTER_FORMATS, EXPORT_FORMATS, FILE_FORMATS, ModelConfig
from bitnet_jax.errors import BitnetError, InputError
from bitnet_jax.formats import ollama
from bitnet_jax.formats.checksums import write_export_file
from bitnet_jax.formats.details import describe
from bitnet_jax.formats.exporting import target
from bitnet_jax.formats.exporting.destination import checked_destination, writing_export
from bitnet_jax.formats.exporting.limits import GGUF_FORMATS, check_exportable, check_peft
from bitnet_jax.formats.exporting.target import ROUNDING, first_difference
from bitnet_jax.formats.gguf.container import TERNARY_TYPES
from bitnet_jax.formats.gguf.writer import write_gguf_adapter, write_gguf_model
from bitnet_jax.formats.hf.config import fits_bitlinear
from bitnet_jax.formats.hf.peft import with_peft_adapters, write_peft
from bitnet_jax.formats.hf.writer import write_transformers
from bitnet_jax.formats.names import unnamed_tensors
from bitnet_jax.formats.opening import LATENT_PREFIX, Name, open_file, open_model
from bitnet_jax.lora.merging import base_of, merged
from bitnet_jax.system.console import format_bytes
from bitnet_jax.system.devices import explain_out_of_memory
from bitnet_jax.weights.rotating import without_rotation
from bitnet_jax.weights.stored import StoredModel

log = logging.getLogger(__name__)


class GgufTypes(NamedTuple):
    ternary: str | None
    embedding: str | None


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
    """Write a model as "hf" (packed), "hf-latent" (trainable in transformers), "gguf" or "ollama". Returns its path.

    LoRA adapters are written as "peft" or "gguf-adapter", or in "ollama" beside their `base`. With `merge` they go into
    the base, whose adapted projections become floats.

    For GGUF, `ternary_type` is TQ2_0 (the default), TQ1_0, Q2_0, Q4_0, or I2_S for bitnet.cpp. `embedding_type`, which
    an untied head shares, is F16, BF16, F32 or Q8_0. By default it is F16, and ternary tables stay packed.
    A StoredModel is read a tensor at a time, twice: to write and to compare.
    """
    if format not in EXPORT_FORMATS:
        raise InputError(f"format must be one of {', '.join(EXPORT_FORMATS)}, not {format!r}.")
    types = GgufTypes(
        _gguf_option("ternary", ternary_type, TERNARY_TYPES, format),
        _gguf_option("embedding", embedding_type, tuple(ROUNDING), format),
    )
    path = checked_destination(output, is_folder=format not in FILE_FORMATS)
    with explain_out_of_memory("Export the model on a machine with more."):
        source = _source(model, checkpoint, base, path)
        _check_adapters(source, format, merge, path)
        merge = merge and not source.merged_adapters
        if format == "peft":
            _export_adapters(source, path)
            return path
        _check_types(source.config, types)
        if format == "ollama" and source.adapters and not merge and ollama.has_own_engine(source.config):
            log.info("Before 0.30, Ollama loads no adapters for Qwen3, so they are merged.")
            merge = True
        source = _merged_for(source, format) if merge else source
        if merge and source.config.weights == "float" and types.ternary not in (None, "I2_S"):
            log.warning("The ternary type has no effect, as merging leaves no projection ternary.")
        check_exportable(source.config, source.tokenizer, format, types.ternary)
        if source.config.rotation and format not in GGUF_FORMATS:
            log.warning("transformers has no rotation, so it is folded into the weights, which become floats.")
            source = without_rotation(source)
        _warn_of_differences(source, format)
        source = dataclasses.replace(source, config=dataclasses.replace(source.config, context=source.longest_context))
        with writing_export(path) as partial:
            if format == "gguf":
                _write_gguf(source, partial, path.stem, types)
            elif format == "gguf-adapter":
                write_gguf_adapter(source, partial, path.stem)
                _say_how_to_serve(source, path)
            elif format == "ollama":
                _write_ollama(source, partial, path.name, types)
            else:
                write_transformers(source, partial, packed=format == "hf" and fits_bitlinear(source.config))
                _verify(source, partial, "F32", "F32")
    return path


def _gguf_option(name: str, value: str | None, choices: tuple[str, ...], format: str) -> str | None:
    if value is None:
        return None
    if format not in ("gguf", "ollama"):
        raise InputError(f"The {name} type is for gguf, and has no effect on {format}. Leave it out.")
    if str(value).upper() not in choices:
        raise InputError(f"The {name} type must be one of {', '.join(choices)}, not {value!r}.")
    return value.upper()


def _check_types(config: ModelConfig, types: GgufTypes) -> None:
    if types.ternary and config.weights == "float":
        raise InputError("A ternary type has no effect on a model with float weights. Leave it out.")
    if types.ternary and not (grid := grid_of(config)).within(TERNARY):
        raise InputError(f"A ternary type has no effect on a model with {grid}. Leave it out.")
    if types.embedding == "Q8_0" and config.width % 32:
        raise InputError(f"Q8_0 needs a width that is a multiple of 32, not {config.width}. Use F16.")


def _warn_of_differences(source: StoredModel, format: str) -> None:
    config = source.config
    if config.document_mask:
        log.warning("Other programs have no model.document_mask, so give them one document at a time.")
    if source.tokenizer.kind == "char":
        outcome = "llama.cpp aborts on" if format in GGUF_FORMATS else "transformers drops"
        log.warning("%s any character that this char tokenizer doesn't know.", outcome)
    if format == "hf" and config.weights == "ternary" and config.activation_bits and not fits_bitlinear(config):
        log.info("transformers can't pack this model, so it gets codes times scales, and float activations.")


def _check_adapters(source: StoredModel, format: str, merge: bool, path: Path) -> None:
    if (adapters := source.adapters or source.merged_adapters) is None:
        if merge or format in ADAPTER_FORMATS:
            raise InputError(f"{source.origin} has no adapters to {'merge' if merge else 'export'}. Name a LoRA run.")
        return
    base = Path(adapters.base.origin.removeprefix(LATENT_PREFIX))
    if base.is_absolute() and base.is_relative_to(path):
        raise InputError(f"{path} holds the adapters' base, which they can't do without. Name another path.")
    if source.adapters is None:
        if format in ADAPTER_FORMATS:
            raise InputError(
                f"No other program runs the adapters of lora.ternary apart, so {format} can't hold them. "
                "Export the whole model, which is as small as its base: choose gguf, hf or ollama."
            )
        return
    if merge and format in ADAPTER_FORMATS:
        raise InputError(f"{format} keeps the adapters apart. Leave out --merge, or choose another format.")
    if not (merge or format in (*ADAPTER_FORMATS, "ollama")):
        raise InputError(
            f"{source.origin} has LoRA adapters. Add --merge, or keep them apart from their base "
            f"({source.adapters.base.origin}) with --format peft, gguf-adapter or ollama."
        )
    if format == "peft":
        check_peft(source.config, source.adapters.lora)
    target.check_adapters()
    if added := set(source.adapters.lora.targets) & set(unnamed_tensors(source.config)):
        raise InputError(f"No other program has the projection {min(added)}. Load the run with bitnet_jax.")


def _merged_for(source: StoredModel, format: str) -> StoredModel:
    """transformers trains a model that is all ternary or all float."""
    result, shapes = merged(source, all_floats=format == "hf-latent"), projection_shapes(source.config)
    widened = [name for name in shapes if result.config.is_float(0, name) and not source.config.is_float(0, name)]
    if weights := sum(each.size for each in block_tensors(source.config, "projection") if each.name in widened):
        bits = 16 if format in GGUF_FORMATS else 32
        log.info(
            f"Ternary weights can't hold the adapters, so {len(widened)} of each layer's {len(shapes)} projections are "
            f"stored as {bits}-bit floats: {format_bytes(weights * bits / 8)}, where two bits a weight take "
            f"{format_bytes(weights / 4)}. --format gguf-adapter or peft leaves the base as it is."
        )
    return result


def _write_gguf(source: StoredModel, path: Path, title: str, types: GgufTypes, without: Collection[str] = ()) -> None:
    write_gguf_model(source, path, title, types.ternary or "TQ2_0", types.embedding, without)
    _verify(source, path, types.embedding or "F16", "F16")
    if types.ternary == "I2_S":
        log.warning("bitnet.cpp misreads I2_S on Arm, so run this file on x86.")
    if source.config.rotation:
        log.warning("This file needs a llama.cpp that reads its prism.hadamard keys. An older one writes gibberish.")
    if source.config.activation == "relu2":
        log.warning(
            "This model needs ReLU², as the file's hidden_activation says. A bitnet.cpp from July 2026 or later that "
            "doesn't read that key runs it with SiLU, and writes worse text: use an earlier one, or transformers."
        )


def _write_ollama(source: StoredModel, folder: Path, title: str, types: GgufTypes) -> None:
    instructions = ollama.modelfile(source, has_adapter=bool(source.adapters))
    folder.mkdir(parents=True)
    (folder / ollama.MODELFILE).write_bytes(instructions.encode())
    lacking = ollama.lacking_types(source.config)
    types = types._replace(ternary=types.ternary or next(kind for kind in ("TQ2_0", "Q4_0") if kind not in lacking))
    _write_gguf(base_of(source), folder / ollama.MODEL_FILE, title, types, lacking)
    if source.adapters:
        write_gguf_adapter(source, folder / ollama.ADAPTER_FILE, title)
    write_export_file(folder, describe(source), sorted(file.name for file in folder.iterdir()))


def _say_how_to_serve(source: StoredModel, path: Path) -> None:
    assert source.adapters
    log.info(f"Export their base ({source.adapters.base.origin}) as gguf, and give llama.cpp --lora {path.name}.")
    if source.conventions.chat_template:
        log.info(
            "llama.cpp takes the chat template from the base. If the base has another or none, use the two files of "
            "--format ollama, whose model.gguf has this run's."
        )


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
