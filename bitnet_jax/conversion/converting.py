"""`convert`: from a float MODEL to a ternary MODEL."""

import dataclasses
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax

from bitnet_jax.backends.packed import WORD_INPUTS
from bitnet_jax.config import DataConfig, ModelConfig, TokenizerConfig
from bitnet_jax.config.checks import check_model
from bitnet_jax.config.conversion import USUAL_GROUP, USUAL_STEPS, USUAL_TOKENS, ConversionSettings
from bitnet_jax.config.fields import build
from bitnet_jax.conversion.general import USUAL_TAUGHT_TOKENS, convert_generally
from bitnet_jax.conversion.layerwise import Calibration, Converted, converted, draw_calibration, ternary_config
from bitnet_jax.conversion.report import Report, report_on
from bitnet_jax.conversion.rotation import can_rotate, rotated
from bitnet_jax.conversion.work import begun_with, working_in
from bitnet_jax.data.preparation import prepare
from bitnet_jax.data.sources import check_sources
from bitnet_jax.errors import InputError
from bitnet_jax.formats.exporting.destination import checked_destination
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.exporting.limits import check_exportable
from bitnet_jax.formats.opening import open_model
from bitnet_jax.inference.loading import pack_model
from bitnet_jax.system.compile_cache import caching_compiles
from bitnet_jax.system.console import console_logging
from bitnet_jax.system.devices import explain_out_of_memory
from bitnet_jax.system.signals import stopping_on_signals
from bitnet_jax.weights.rotating import with_rotation
from bitnet_jax.weights.stored import StoredModel

log = logging.getLogger(__name__)

Name = str | os.PathLike[str]

_FEWEST_READ_TOKENS = 8_000_000


@dataclass(frozen=True)
class ConversionResult:
    path: Path
    loss_before: float
    loss_after: float
    """Both are in nats, on text that was held out."""
    held_out_tokens: int
    report: Report


@stopping_on_signals()
def convert(
    model: Name,
    data: Name | Sequence[Name] | None = None,
    output: Name | None = None,
    checkpoint: str | int = "best",
    *,
    reading: DataConfig | None = None,
    **options: float | None,
) -> ConversionResult:
    """Make a float model ternary, on text that it writes and on any in `data`. Called again after a stop, it resumes.

    `output` becomes a transformers folder, or a GGUF file if it ends in .gguf. `reading` says how the files are read,
    and `options` are the fields of `ConversionSettings`.
    """
    if output is None:
        raise InputError("convert needs a path for the ternary model. Pass it as output=.")
    settings, format = (
        build(ConversionSettings, options),
        "gguf" if os.fspath(output).lower().endswith(".gguf") else "hf",
    )
    reading = _reading(data, reading, settings)
    path = checked_destination(output, is_folder=format == "hf")
    if Path(model).expanduser().resolve() == path:
        raise InputError(f"{path} is the float model itself, which would be lost. Name another output.")
    with (
        console_logging(),
        explain_out_of_memory("Fewer --tokens need less, and --minutes 0 the least."),
        caching_compiles(),
    ):
        source, folder = open_model(model, checkpoint), path.with_name(f"{path.name}.converting")
        if settings.hadamard:
            source = _with_hadamard(source, settings.hadamard)
        if source.config.rotation and format != "gguf":
            raise InputError("Only GGUF holds a Hadamard rotation. Name an --output that ends in .gguf.")
        config = ternary_config(source, _scale_group(source.config, settings.scale_group))
        check_exportable(config, source.tokenizer, format)
        if (settings.context or 0) > config.context:
            raise InputError(f"--context is {settings.context}, and the model's is only {config.context}. Lower it.")
        if reading and settings.minutes is None and "minutes" not in (begun_with(folder) or ["minutes"]):
            log.info("The unfinished conversion is a block-wise fit alone, as with --minutes 0, and goes on as one.")
            settings = dataclasses.replace(settings, minutes=0)
        text = None
        if reading:
            corpus = prepare(reading, TokenizerConfig(), source.tokenizer, source.conventions)
            # With --minutes, how many rows are wanted is known only once the model has been timed.
            tokens = (
                _FEWEST_READ_TOKENS // 8 if settings.minutes else USUAL_TAUGHT_TOKENS // 2 * (settings.minutes != 0)
            )
            text = draw_calibration(corpus, config, settings, max(tokens, settings.tokens or USUAL_TOKENS))
        with _converting(source, config, text, settings, folder) as result:
            export(result.model, format, path)
        return ConversionResult(
            path, result.loss_before, result.loss_after, result.held_out_tokens, _report(source, path, settings)
        )


def _with_hadamard(source: StoredModel, block: int) -> StoredModel:
    if source.config.rotation or source.config.weights != "float":
        raise InputError(f"--hadamard needs a float model that isn't rotated yet, which {source.origin} isn't.")
    try:
        check_model(dataclasses.replace(source.config, rotation=block))
    except InputError as error:
        raise InputError(f"--hadamard sets model.rotation. {error}") from error
    return dataclasses.replace(with_rotation(source, block), stamp=f"{source.stamp} in blocks of {block}")


def _reading(
    data: Name | Sequence[Name] | None, reading: DataConfig | None, settings: ConversionSettings
) -> DataConfig | None:
    if not data:
        if settings.minutes == 0:
            raise InputError("--minutes 0 fits the blocks to your text alone. Name it in --data, or give some minutes.")
        if reading not in (None, DataConfig()):
            raise InputError("--set says how the files of --data are read. Name some, or leave it out.")
        return None
    reading = dataclasses.replace(
        reading or DataConfig(),
        train=tuple(os.fspath(file) for file in ([data] if isinstance(data, str | os.PathLike) else data)),
        max_tokens=max(settings.tokens or 0, _FEWEST_READ_TOKENS),
        long_records="drop",  # The fit takes a sample of whole records, and an unfinished one resumes on that sample.
    )
    check_sources(reading)
    return reading


@contextmanager
def _converting(
    floats: StoredModel, config: ModelConfig, text: Calibration | None, settings: ConversionSettings, folder: Path
) -> Iterator[Converted]:
    if text and settings.minutes == 0:
        with converted(
            floats, config, text, USUAL_STEPS if settings.steps is None else settings.steps, folder
        ) as result:
            yield result
        return
    source = rotated(floats, settings.seed) if settings.rotate and can_rotate(config) else floats
    if source.config.tie_head != config.tie_head:
        log.info(
            "The rotation unties the head, so the file holds a second table. --no-rotation makes a worse model without."
        )
    config = dataclasses.replace(config, tie_head=source.config.tie_head)
    with working_in(folder, {"model": floats.stamp, "text": text and text.digest, **vars(settings)}) as work:
        yield convert_generally(source, config, text, settings, work)


def _report(source: StoredModel, path: Path, settings: ConversionSettings) -> Report:
    """Empty for the block-wise fit alone, which may be used because the whole float model doesn't fit in memory."""
    if settings.minutes == 0:
        return Report({}, {})
    log.info(f"Wrote {path}. Comparing it with the float model.")
    return report_on(*(pack_model(each, jax.local_devices()[0]) for each in (source, open_model(path))))


def _scale_group(config: ModelConfig, asked: int | None) -> int | None:
    if asked is not None:
        return asked or None
    fitting = math.gcd(USUAL_GROUP, *config.input_widths, config.is_hybrid * config.linear_sizes.value_size)
    return fitting if fitting >= WORD_INPUTS else None  # The fast kernels take no smaller one.
