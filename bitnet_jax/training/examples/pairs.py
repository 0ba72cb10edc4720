"""Pairs of a chosen and a rejected answer, with the reference's NLL of each, which is computed once."""

import hashlib
import io
import itertools
import json
import logging
import math
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bitnet_jax.config.schema import COMPUTE_SETTINGS
from bitnet_jax.core.model import Tree
from bitnet_jax.core.objectives import Answer, Batch, Dpo, Metrics
from bitnet_jax.data.batch import as_batch
from bitnet_jax.data.pipeline import evaluation_rows, padded_batches, training_rows, training_samples
from bitnet_jax.errors import BitnetError, check_format_version
from bitnet_jax.runs.folder import RunFolder, RunRecord
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.system.storage import Location
from bitnet_jax.training import hosts
from bitnet_jax.training.examples.text import TextExamples, row_by_source

log = logging.getLogger(__name__)

NLL_SLACK, NLL_SLACK_SHARE = 0.05, 0.1
"""Collapse is a rise of the chosen answers' NLL by more than both: in nats a token, and as a share of itself."""
_LOG_EVERY_SECONDS = 30
FILE = "reference.npz"
FORMAT_VERSION = 1


def key_of(tokens: np.ndarray, is_scored: np.ndarray) -> int:
    content = np.where(is_scored, tokens, ~tokens).astype("<i4").tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


@dataclass
class ReferenceTable:
    model: str
    """The reference model's fingerprint."""
    covers: str = ""
    """Names the batches that it is known to be complete for."""
    nll: dict[int, float] = field(default_factory=dict)

    @staticmethod
    def read(folder: Location, model: str) -> "ReferenceTable | None":
        """None if the folder has none for this model."""
        if not (file := folder / FILE).exists():
            return None
        try:
            stored = dict(np.load(io.BytesIO(file.read()), allow_pickle=False))
            version, own, covers = (stored[name].item() for name in ("format_version", "model", "covers"))
            nll = dict(zip(stored["keys"].tolist(), stored["nats"].tolist(), strict=True))
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, ValueError):
            log.warning(f"{file} is damaged, so it is computed again.")
            return None
        check_format_version(version, FORMAT_VERSION, file.url)
        return ReferenceTable(model, covers, nll) if own == model else None

    def write(self, folder: Location) -> None:
        keys, nll, content = np.array([*self.nll], np.uint64), np.array([*self.nll.values()]), io.BytesIO()
        np.savez(content, format_version=FORMAT_VERSION, model=self.model, covers=self.covers, keys=keys, nats=nll)
        (folder / FILE).write(content.getvalue())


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


def pair_batch(rows: np.ndarray, reference: dict[int, float] | None) -> Batch:
    """As `PairObjective.loss` takes it. An answer's reference NLL is spread evenly over its tokens."""
    batch = as_batch(rows, None)
    weights, (advantages, nll), sides = batch.loss_weights, np.zeros((2, *rows.shape), np.float32), sides_of(batch)
    for pair in zip(sides[::2], sides[1::2], strict=True):
        counts = [weights[row, places].sum() for row, places, *_ in pair]
        for (row, places, key, _), count, sign in zip(pair, counts, (1, -1), strict=True):
            advantages[row, places], nll[row, places] = (
                sign,
                weights[row, places] * (reference[key] / count if reference else 0),
            )
            weights[row, places] /= sum(counts)
    return batch._replace(advantages=advantages, reference_nll=nll)


@dataclass
class PairExamples(TextExamples):
    table: ReferenceTable

    def items(self) -> Any:
        config, plan = self.plan.config, self.plan
        rows = training_rows(self.corpus, config.model.context, config.train.batch_size, self.seed, plan.local_rows())
        reference = self.table.nll if plan.objective.needs_reference else None
        return rows.map(lambda local_rows: plan.put(pair_batch(local_rows, reference)))

    def validate(self, params: Tree, should_stop: Callable[[], bool]) -> Row | None:
        def metrics(losses: list[tuple[Side, float]]) -> Metrics:
            columns = np.array([(nll, side.targets, self.table.nll[side.key]) for side, nll in losses]).T
            chosen, rejected = Answer(*columns[:, ::2]), Answer(*columns[:, 1::2])
            return self.plan.objective.validate(chosen, rejected) | {
                "val_chosen_nll": chosen.nll / chosen.tokens,
                "val_reference_chosen_nll": chosen.reference_nll / chosen.tokens,
            }

        context, streams = self.plan.config.model.context, self.corpus.validation.items()
        losses = {
            name: [*self._losses(params, evaluation_rows(own, context), should_stop)]
            for name, own in streams
            if len(own)
        }
        return None if should_stop() else row_by_source({name: metrics(own) for name, own in losses.items() if own})

    def has_collapsed(self, row: Row) -> bool:
        """The loss also falls if both answers become unlikely, and the model then writes neither."""
        now, before = row["val_chosen_nll"], row["val_reference_chosen_nll"]
        if collapsed := now > before + max(NLL_SLACK, NLL_SLACK_SHARE * before):
            log.warning(
                f"The chosen answers' NLL has risen from {before:.3f} to {now:.3f} a token, so this step can't be the "
                f"best checkpoint. Lower optimizer.lr{', or raise dpo.beta' * isinstance(self.plan.objective, Dpo)}."
            )
        return collapsed

    def complete_table(self, reference: Callable[[], Tree], save: Callable[[], None]) -> None:
        """Add the pairs that the run will meet and the table lacks: a short run needs few of a large set."""
        config, table = self.plan.config, self.table
        context, samples = config.model.context, (self.plan.total_steps - self.data_start) * config.train.batch_size
        samples *= self.plan.objective.needs_reference  # Validation always needs it, to see a collapse.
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
            row for row in rows if any(side.key not in table.nll for side in sides_of(as_batch(row[None], None)))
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
        for side, nll in losses:
            if not math.isfinite(nll):
                raise BitnetError("The reference model's loss isn't finite. Set train.precision=float32.")
            self.table.nll.setdefault(side.key, nll)
            if time.monotonic() > due:
                due = time.monotonic() + _LOG_EVERY_SECONDS
                log.info(f"Scored {len(self.table.nll):,} answers.")

    def _losses(
        self, params: Tree, rows: Iterator[np.ndarray], should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[Side, float]]:
        """Each answer and its NLL."""
        padded = padded_batches(rows, self.plan.config.model.context, self.plan.micro_batch_size)
        batches, again = itertools.tee(as_batch(each, None) for each in padded)
        until_stopped = itertools.takewhile(lambda _: not should_stop(), batches)
        losses = self.runner.token_nll(params, map(self.plan.put_whole, until_stopped))
        for nll_BT, batch in zip(losses, again, strict=False):
            scored = np.where(batch.loss_weights > 0, np.pad(np.asarray(nll_BT, np.float64), [(0, 0), (1, 0)]), 0)
            yield from ((side, float(scored[side.row, side.places].sum())) for side in sides_of(batch))


def pair_examples(
    text: TextExamples, reference: Callable[[], Tree], folder: RunFolder, record: RunRecord
) -> PairExamples:
    changed = text.plan.config.model.changed_settings
    settings = {name: value for name, value in changed.items() if name not in (*COMPUTE_SETTINGS, "init_from")}
    model = json.dumps([record.reference or (record.base or {}).get("fingerprints"), settings], sort_keys=True)
    table = hosts.on_every_host(partial(ReferenceTable.read, folder.root, model))
    # A branch takes its parent's reference NLL, which another machine might round differently.
    if not table and record.branch:
        parents = hosts.on_every_host(partial(ReferenceTable.read, Location(record.branch["parent"]), model))
        table = parents and ReferenceTable(model, nll=parents.nll)
    pairs = PairExamples(**vars(text), table=table or ReferenceTable(model))
    pairs.complete_table(reference, lambda: pairs.table.write(folder.root) if hosts.is_primary() else None)
    return pairs
