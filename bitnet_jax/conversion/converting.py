"""`convert`: from a float MODEL and some files to a ternary MODEL."""

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bitnet_jax.backends.packed import WORD_INPUTS
from bitnet_jax.config import DataConfig, ModelConfig, TokenizerConfig
from bitnet_jax.config.conversion import USUAL_GROUP, ConversionSettings
from bitnet_jax.config.fields import build
from bitnet_jax.conversion.layerwise import converted, draw_calibration, ternary_config
from bitnet_jax.data.preparation import prepare
from bitnet_jax.data.sources import check_sources
from bitnet_jax.errors import InputError
from bitnet_jax.formats.exporting.destination import checked_destination
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.exporting.limits import check_exportable
from bitnet_jax.formats.opening import open_model
from bitnet_jax.system.compile_cache import caching_compiles
from bitnet_jax.system.console import console_logging
from bitnet_jax.system.devices import explain_out_of_memory
from bitnet_jax.system.signals import stopping_on_signals

Name = str | os.PathLike[str]

_FEWEST_READ_TOKENS = 8_000_000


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
    reading = dataclasses.replace(
        reading or DataConfig(),
        train=files,
        max_tokens=max(settings.tokens, _FEWEST_READ_TOKENS),
        long_records="drop",  # The fit takes a sample of whole records, and an unfinished one resumes on that sample.
    )
    check_sources(reading)
    path = checked_destination(output, is_folder=format == "hf")
    if Path(model).expanduser().resolve() == path:
        raise InputError(f"{path} is the float model itself, which would be lost. Name another output.")
    with console_logging(), explain_out_of_memory("Fewer --tokens need less."), caching_compiles():
        source = open_model(model, checkpoint)
        config = ternary_config(source, _scale_group(source.config, settings.scale_group))
        check_exportable(config, source.tokenizer, format)
        if (settings.context or 0) > config.context:
            raise InputError(f"--context is {settings.context}, and the model's is only {config.context}. Lower it.")
        corpus = prepare(reading, TokenizerConfig(), source.tokenizer, source.conventions)
        text, work = draw_calibration(corpus, config, settings), path.with_name(f"{path.name}.converting")
        with converted(source, config, text, settings.steps, work) as (stored, before, after):
            export(stored, format, path)
    return ConversionResult(path, before, after, int(sum(batch.targets[1].sum() for batch in text.held_out)))


def _scale_group(config: ModelConfig, asked: int | None) -> int | None:
    if asked is not None:
        return asked or None
    fitting = math.gcd(USUAL_GROUP, config.width, config.attention_width, config.ffn)
    return fitting if fitting >= WORD_INPUTS else None  # The fast kernels take no smaller one.
