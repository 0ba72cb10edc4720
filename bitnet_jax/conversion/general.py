"""The default conversion: write text, rotate, fit the blocks and distil. This file sizes those stages and runs them."""

import itertools
import logging
import math
import time
from typing import NamedTuple

import jax
import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.conversion import USUAL_STEPS, USUAL_TOKENS, ConversionSettings
from bitnet_jax.conversion.distilling import Distillation
from bitnet_jax.conversion.layerwise import BATCH_TOKENS, Calibration, Converted, fit_blocks, held_out_loss
from bitnet_jax.conversion.own_text import OwnText, recited
from bitnet_jax.conversion.teacher import TaughtText, Teacher, write_rows
from bitnet_jax.conversion.widening import choose_wide, with_wide_as_floats
from bitnet_jax.conversion.work import WorkFolder
from bitnet_jax.core.objectives import Batch
from bitnet_jax.inference.cached_rows import rows_that_fit
from bitnet_jax.inference.loading import pack_model
from bitnet_jax.weights.stored import StoredModel

log = logging.getLogger(__name__)

USUAL_TAUGHT_TOKENS = 6 << 16
_USUAL_EPOCHS = 1.5
_FINISHING_SHARE = 0.25
"""Of the steps. Every other one of those is on-policy."""
_PART_TOKENS = 1 << 15
_PARTS_PER_CORRECTION = 12
_LARGEST_CACHE_BYTES = 8 << 30
_WRITING_SHARE, _DISTILLING_SHARE, _CORRECTING_SHARE, _CLOSING_SHARE = 0.25, 0.36, 0.08, 0.04
"""Of --minutes. Distillation takes what the other stages leave, and its usual share only after a resume."""


class Sizes(NamedTuple):
    parts: int
    part_rows: int
    fitted_tokens: int
    block_steps: int


def convert_generally(
    source: StoredModel,
    config: ModelConfig,
    data: Calibration | None,
    settings: ConversionSettings,
    work: WorkFolder,
) -> Converted:
    """`source` is the float model, which may be rotated. `config` is the ternary model's."""
    began, is_resumed, context = time.monotonic(), work.has("sizes"), settings.context_for(config)
    text, sizes = _write_text(source, data, settings, work)
    rows = max(BATCH_TOKENS // context, 1)
    batches = (
        part.rows(own).text
        for number, part in enumerate(map(text.read, range(text.parts)))
        for own in np.resize(text.trained_rows(number), (len(text.trained_rows(number)) // rows, rows))
    )
    held_out = data.held_out if data else [text.read(0).rows(slice(rows * at, rows * (at + 1))).text for at in (0, 1)]
    fitted_text = Calibration([*itertools.islice(batches, math.ceil(sizes.fitted_tokens / (rows * context)))], held_out)
    wide = work.decided("wide", lambda: choose_wide(source, config, fitted_text) if settings.widen else ())
    fitted = fit_blocks(source, config, fitted_text, sizes.block_steps, work, wide)
    log.info(f"The fitted blocks have a held-out loss of {fitted.loss_after:.4f}, from {fitted.loss_before:.4f}.")

    distillation, is_chat = (
        Distillation(fitted.model, text, work, settings.seed),
        bool(source.conventions.chat_template),
    )

    def count_steps() -> list[int]:
        if settings.minutes is None:
            return [math.ceil(_USUAL_EPOCHS * text.parts * sizes.part_rows * context / distillation.step_tokens)]
        step_seconds, seconds = distillation.seconds_per_step(), 60 * settings.minutes
        left = (1 - _CLOSING_SHARE - _CORRECTING_SHARE * is_chat) * seconds - (time.monotonic() - began)
        if left < step_seconds and not is_resumed:
            log.warning("The fit took all of --minutes, so there is no time to distil. More gives a better model.")
        return [max(int((_DISTILLING_SHARE * seconds if is_resumed else left) / step_seconds), 0)]

    [steps] = work.decided("steps", count_steps)
    student = distillation.run(steps, steps - round(_FINISHING_SHARE * steps))
    corrections = _write_corrections(source, student, text, settings.seed) if is_chat and steps else None
    distilled = distillation.run(steps, steps, corrections)
    if (loss := held_out_loss(distilled, held_out)) <= fitted.loss_after:
        fitted = fitted._replace(model=distilled, loss_after=loss)
    else:
        log.warning(f"Distilling took the held-out loss to {loss:.4f}, so the fitted blocks are kept as they were.")
    return fitted._replace(model=with_wide_as_floats(fitted.model, wide))


def _write_text(
    source: StoredModel, data: Calibration | None, settings: ConversionSettings, work: WorkFolder
) -> tuple[TaughtText, Sizes]:
    """Every other row is the user's, for as long as those last. The first two batches are held out."""
    teacher, context = Teacher.of(source), settings.context_for(source.config)
    sizes = Sizes(*work.decided("sizes", lambda: _sizes(teacher, settings)))
    text, own = (
        TaughtText(work, sizes.parts, sizes.part_rows, context, 2 * max(BATCH_TOKENS // context, 1)),
        OwnText(teacher.model),
    )
    given: list[tuple[Batch, int]] = [
        (batch, row) for batch in (data.fitted if data else ()) for row in range(len(batch.tokens))
    ]
    for part in itertools.filterfalse(text.has, range(sizes.parts)):
        began, rng = time.monotonic(), np.random.default_rng([settings.seed, part])
        numbers = range(part * sizes.part_rows - text.held_out_rows, (part + 1) * sizes.part_rows - text.held_out_rows)
        scripts = [
            recited(*given[number // 2]) if 0 <= number < 2 * len(given) and not number % 2 else own.script(row_rng)
            for number, row_rng in zip(numbers, rng.spawn(len(numbers)), strict=True)
        ]
        text.save(part, write_rows(teacher, scripts, context, rng))
        left = (time.monotonic() - began) * (sizes.parts - part - 1) / 60
        log.info(f"Writing text, part {part + 1}/{sizes.parts}: about {left:.0f} min left.")
    return text, sizes


def _write_corrections(source: StoredModel, student: StoredModel, text: TaughtText, seed: int) -> TaughtText | None:
    corrections = text._replace(
        name="corrections", parts=math.ceil(text.parts / _PARTS_PER_CORRECTION), held_out_rows=0
    )
    if missing := [*itertools.filterfalse(corrections.has, range(corrections.parts))]:
        log.info("The student drafts answers, and the float model finishes them.")
        teacher, drafter = Teacher.of(source), pack_model(student, jax.local_devices()[0])
    for part in missing:
        own, rng = OwnText(teacher.model), np.random.default_rng([seed, text.parts + part])
        if not (drafts := own.drafts(drafter, text.part_rows * text.context, text.context, rng)):
            log.info(f"No question and answer fit in a row of {text.context} tokens, so no step is on-policy.")
            return None
        shared = itertools.cycle(drafts)
        corrections.save(
            part, write_rows(teacher, [own.corrections(shared) for _ in range(text.part_rows)], text.context, rng)
        )
    return corrections


def _sizes(teacher: Teacher, settings: ConversionSettings) -> Sizes:
    context, tokens = settings.context_for(teacher.model.config), float(USUAL_TAUGHT_TOKENS)
    most_rows = max(_PART_TOKENS // context, 1)
    rows = rows_that_fit(teacher.model.decoder, most_rows, context, most_rows)
    if settings.minutes:
        own, rng, length = OwnText(teacher.model), np.random.default_rng(0), min(context, 4)
        for _ in range(2):  # The first compiles.
            began = time.monotonic()
            write_rows(teacher, [own.script(rng) for _ in range(rows)], length, rng)
        tokens = _WRITING_SHARE * 60 * settings.minutes * rows * length / (time.monotonic() - began)
    factor = tokens / USUAL_TAUGHT_TOKENS
    tokens = max(min(tokens, _LARGEST_CACHE_BYTES / (2 * teacher.model.config.width)), settings.tokens or 0)
    fewest_rows = 4 * max(BATCH_TOKENS // context, 1)
    parts = max(min(math.ceil(tokens / (rows * context)), int(tokens / (fewest_rows * context))), 1)
    return Sizes(
        parts,
        max(math.ceil(tokens / (parts * context)), fewest_rows),
        settings.tokens or math.ceil(USUAL_TOKENS * min(factor, 2)),
        round(USUAL_STEPS * min(factor, 4)) if settings.steps is None else settings.steps,
    )
