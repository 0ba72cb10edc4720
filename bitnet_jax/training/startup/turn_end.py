"""LoRA on a base that never learned the token that ends a turn, as a base model with ChatML's tokens hasn't.

The head is frozen, and its rows for untrained tokens are nearly alike, so no adapter can single that token out. The
adapters learn to write the end of text there instead. Every program stops at that too, and the template stays as it is.
"""

import dataclasses
import itertools
import logging
import math
from functools import partial

import numpy as np

from bitnet_jax.data.batch import as_batch, with_target
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.pipeline import evaluation_rows, padded_batches
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.formats.details import conventions_to_json
from bitnet_jax.lora.adapters import attached
from bitnet_jax.lora.base import Base
from bitnet_jax.lora.passes import LayerwisePasses
from bitnet_jax.runs.folder import RunRecord
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import warm_start

log = logging.getLogger(__name__)

_ROWS_SEARCHED = 256


def with_untrained_end(
    plan: TrainingPlan, start: warm_start.WarmStart, corpus: Corpus, record: RunRecord, base: Base
) -> tuple[TrainingPlan, Corpus, RunRecord]:
    """Untrained means that where answers end, the token is less likely than chance and than the end of text."""
    if plan.objective.data == "prompts" or plan.untrained_end is not None or not corpus.conventions.chat_template:
        return plan, corpus, record
    renderer = Renderer(corpus.tokenizer, corpus.conventions)
    spelling = renderer.turn_end
    if spelling is None or (end := renderer.special_tokens[spelling]) == plan.eos_id:
        return plan, corpus, record
    end_nll, eos_nll = _nll_at_ends(plan, start, corpus, base, end)
    if end_nll <= max(math.log(plan.vocab_size), eos_nll):
        return plan, corpus, record
    log.info(
        f"The base never learned to write {spelling} (its NLL is {end_nll:.1f}), and LoRA can't train the head. So the "
        f"adapters learn to end an answer with {corpus.tokenizer.eos_token}, where other programs stop too."
    )
    conventions = dataclasses.replace(corpus.conventions, untrained_end=end)
    return (
        dataclasses.replace(plan, untrained_end=end),
        dataclasses.replace(corpus, conventions=conventions),
        dataclasses.replace(record, conventions=conventions_to_json(conventions)),
    )


def _nll_at_ends(plan: TrainingPlan, start: warm_start.WarmStart, corpus: Corpus, base: Base, end: int) -> list[float]:
    """The mean NLL of `end`, and of the end of text in its place, on one micro-batch. Zeros if no answer ends so."""
    context = plan.config.model.context
    rows = itertools.chain(
        *(itertools.islice(evaluation_rows(each, context), _ROWS_SEARCHED) for each in corpus.train.values())
    )
    # A scored token has no flags.
    found = next(padded_batches((row for row in rows if (row == end).any()), context, plan.micro_batch_size), None)
    if found is None:
        return [0.0, 0.0]
    batch, adapters = as_batch(found, None), warm_start.first_state(plan, start).params
    passes = LayerwisePasses(plan.model, partial(attached, plan.config.lora), plan.objective)
    placed = plan.put_whole(batch)
    [x_BTD] = passes.last_states(base, adapters, [placed])
    losses = (passes.score(base.tables, each, x_BTD) for each in (placed, with_target(placed, end, plan.eos_id)))
    return [float(np.asarray(nll_BT)[found[:, 1:] == end].mean()) for nll_BT in losses]
