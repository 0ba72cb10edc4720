"""DPO: batches of pairs with the reference's losses, which are computed once."""

import itertools
import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bitnet_jax.data.batch import Batch
from bitnet_jax.data.pipeline import as_batch, evaluation_rows, padded_batches, training_rows, training_samples
from bitnet_jax.data.streams import TokenStream
from bitnet_jax.errors import BitnetError
from bitnet_jax.model import Tree
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.training.method import Method, mean_row
from bitnet_jax.training.preferences.reference_table import ReferenceTable, key_of

log = logging.getLogger(__name__)

NLL_SLACK, NLL_SLACK_SHARE = 0.05, 0.1
"""Collapse is a rise of the chosen answers' NLL by more than both: in nats a token, and as a share of itself."""
_LOG_EVERY_SECONDS = 30


class Side(NamedTuple):
    """The chosen or the rejected answer with its prompt, and where they lie in a batch."""

    row: int
    places: slice
    key: int
    targets: int


def sides_of(batch: Batch) -> list[Side]:
    """Chosen and rejected take turns. Padding has nothing scored."""
    return [
        Side(row, places, key_of(tokens[places], weights[places] > 0), int(np.count_nonzero(weights[places])))
        for row, (tokens, weights, starts) in enumerate(zip(*batch[:3], strict=True))
        for places in itertools.starmap(slice, itertools.pairwise([*np.unique(starts).tolist(), len(tokens)]))
        if weights[places].any()
    ]


def pair_batch(rows: np.ndarray, reference: dict[int, float]) -> Batch:
    """As `dpo_loss` takes it. The loss sums an answer's reference, so that is spread evenly over its tokens."""
    batch = as_batch(rows, None)
    weights, (advantages, nats), sides = batch.loss_weights, np.zeros((2, *rows.shape), np.float32), sides_of(batch)
    for pair in zip(sides[::2], sides[1::2], strict=True):
        counts = [weights[row, places].sum() for row, places, *_ in pair]
        for (row, places, key, _), count, sign in zip(pair, counts, (1, -1), strict=True):
            advantages[row, places], nats[row, places] = sign, weights[row, places] * (reference[key] / count)
            weights[row, places] /= sum(counts)
    return batch._replace(advantages=advantages, reference_nats=nats)


@dataclass
class Dpo(Method):
    table: ReferenceTable

    def items(self) -> Any:
        config, plan = self.plan.config, self.plan
        rows = training_rows(self.corpus, config.model.context, config.train.batch_size, self.seed, plan.local_rows())
        return rows.map(lambda local_rows: plan.put(pair_batch(local_rows, self.table.nats)))

    def validate(self, params: Tree, should_stop: Callable[[], bool]) -> Row | None:
        beta = self.plan.config.dpo.beta

        def pairs(stream: TokenStream) -> Iterator[Row]:
            losses = [*self._losses(params, evaluation_rows(stream, self.plan.config.model.context), should_stop)]
            rewards = [beta * (self.table.nats[side.key] - nats) for side, nats in losses]
            for (side, nats), chosen, rejected in zip(losses[::2], rewards[::2], rewards[1::2], strict=True):
                yield {
                    "val_loss": float(np.logaddexp(0, rejected - chosen)),
                    "val_accuracy": float(chosen > rejected),
                    "val_chosen_reward": chosen,
                    "val_rejected_reward": rejected,
                    "val_chosen_nll": nats / side.targets,
                    "val_reference_chosen_nll": self.table.nats[side.key] / side.targets,
                }

        examples = {name: [*pairs(stream)] for name, stream in self.corpus.validation.items() if len(stream)}
        return None if should_stop() else mean_row(examples)

    def has_collapsed(self, row: Row) -> bool:
        """The loss also falls if both answers become unlikely, and the model then writes neither."""
        now, before = row["val_chosen_nll"], row["val_reference_chosen_nll"]
        if collapsed := now > before + max(NLL_SLACK, NLL_SLACK_SHARE * before):
            log.warning(
                f"The chosen answers' NLL has risen from {before:.3f} to {now:.3f} a token, so this step can't be the "
                "best checkpoint. Lower optimizer.lr, or raise dpo.beta."
            )
        return collapsed

    def complete_table(self, reference: Callable[[], Tree], save: Callable[[], None]) -> None:
        """Add the pairs that the run will meet and the table lacks: a short run needs few of a large set."""
        config, table = self.plan.config, self.table
        context, samples = config.model.context, (self.plan.total_steps - self.data_start) * config.train.batch_size
        covers = json.dumps([self.corpus.fingerprint, self.seed, samples], sort_keys=True)
        if table.covers == covers:
            return
        streams, drawn = [*self.corpus.validation.values()], training_samples(self.corpus, context, self.seed)
        if samples >= self.corpus.samples_per_epoch(context):
            streams, samples = [*streams, *self.corpus.train.values()], 0
        rows = itertools.chain(
            *(evaluation_rows(stream, context) for stream in streams if len(stream)),
            (drawn[index] for index in range(samples)),
        )
        lacking = (
            row for row in rows if any(side.key not in table.nats for side in sides_of(as_batch(row[None], None)))
        )
        try:
            for first in lacking:
                log.info("Scoring the pairs with the reference model. That is done once.")
                self._add(self._losses(reference(), itertools.chain([first], lacking)))
            table.covers = covers
        finally:  # What an interrupted pass has found is kept.
            save()

    def _add(self, losses: Iterable[tuple[Side, float]]) -> None:
        due = time.monotonic() + _LOG_EVERY_SECONDS
        for side, nats in losses:
            if not math.isfinite(nats):
                raise BitnetError("The reference model's loss isn't finite. Set train.precision=float32.")
            self.table.nats.setdefault(side.key, nats)
            if time.monotonic() > due:
                due = time.monotonic() + _LOG_EVERY_SECONDS
                log.info(f"Scored {len(self.table.nats):,} answers.")

    def _losses(
        self, params: Tree, rows: Iterator[np.ndarray], should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[Side, float]]:
        """Each answer and its NLL."""
        padded = padded_batches(rows, self.plan.config.model.context, self.plan.micro_batch_size)
        batches, again = itertools.tee(as_batch(each, None) for each in padded)
        until_stopped = itertools.takewhile(lambda _: not should_stop(), batches)
        losses = self.runner.token_losses(params, map(self.plan.put_whole, until_stopped))
        for nats_BT, batch in zip(losses, again, strict=False):
            scored = np.where(batch.loss_weights > 0, np.pad(np.asarray(nats_BT, np.float64), [(0, 0), (1, 0)]), 0)
            yield from ((side, float(scored[side.row, side.places].sum())) for side in sides_of(batch))
