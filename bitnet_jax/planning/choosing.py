"""Choosing the depth and the length. Only a model that the law favours is timed, until the favourite has been."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bitnet_jax.backends.choosing import choose_for_run
from bitnet_jax.backends.placement import make_mesh
from bitnet_jax.config import Config, scaling
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.pipeline import training_rows
from bitnet_jax.data.preparation import prepare_for
from bitnet_jax.data.sources import resolve_sources
from bitnet_jax.data.tokenizer_loading import planned_vocab_size
from bitnet_jax.errors import OutOfMemoryError
from bitnet_jax.planning import law
from bitnet_jax.planning.depths import at_depth, keys_of, valid_depths
from bitnet_jax.system.devices import Device, bytes_per_device, memory_limit
from bitnet_jax.training.plan import TrainingPlan, with_records
from bitnet_jax.training.runner import step_bytes
from bitnet_jax.training.startup import warm_start
from bitnet_jax.training.startup.context import MEMORY_SHARE, fit_context
from bitnet_jax.training.timing import Timing, time_steps

log = logging.getLogger(__name__)

MOST_TIMINGS = 6
FEWEST_STEPS = 20
BYTES_PER_TOKEN = 3.3
UNKNOWN_TOKENS = 1e15
LEAST_TOKEN_LIMIT = 50_000_000
"""A corpus below this is read whole, even if the run needs less of it."""
MOST_VALIDATION_TOKENS = 1_000_000
EVALUATION_BUDGET = 0.03
"""Of the run's time."""


class Text(NamedTuple):
    """Tokens, as the files' sizes suggest or as one vocabulary gave them."""

    tokens: float
    validation_tokens: float
    settings: tuple[str, ...] = ()
    corpus: Corpus | None = None

    @property
    def has_records(self) -> bool:
        return bool(self.corpus and self.corpus.has_records)


class Shape(NamedTuple):
    """What a step's time depends on."""

    layers: int
    batch_size: int


class Measurement(NamedTuple):
    timing: Timing
    accumulate: int
    step_work: int
    """Weights times tokens."""


class Choice(NamedTuple):
    config: Config
    epochs: float
    seconds: float
    loss: float

    @property
    def tokens(self) -> int:
        return (self.config.train.steps or 0) * self.config.train.batch_size * self.config.model.context

    @property
    def shape(self) -> Shape:
        return Shape(self.config.model.layers, self.config.train.batch_size)


@dataclass
class Planner:
    overrides: Sequence[str]
    given: Config
    """The overrides at a small depth."""
    devices: Sequence[Device]
    seconds: float
    text: Text = Text(UNKNOWN_TOKENS, 0)
    measured: dict[Shape, Measurement] = field(default_factory=dict)
    too_deep: float = math.inf

    def choose(self) -> Choice:
        self.text = guess = self._guess_text()
        self._measure(self.given)
        choice = self._settle()
        for _ in range(2):  # The real count of tokens may favour another depth, which has another vocabulary.
            self._read_text(before := choice, guess.tokens)
            choice = self._settle()
            if choice.config.tokenizer == before.config.tokenizer:
                break
        else:
            self._read_text(choice, guess.tokens)
        self._measure(choice.config, is_final=True)
        return self._fill(*choice.shape, self.seconds)

    def best(self, seconds: float) -> Choice:
        """A shape that hasn't been timed gets the FLOP/s of the nearest that has."""
        choices: list[Choice] = []
        for config in valid_depths([*self.text.settings, *self.overrides]):
            layers, weights = config.model.layers, scaling.multiplied_weights(config.model)
            if choices and (layers >= self.too_deep or weights > law.MOST_WEIGHTS_PER_TOKEN * self.text.tokens):
                break
            rough = self._fill(layers, config.train.batch_size, seconds)
            rows = scaling.batch_size_for(config, law.effective_tokens(rough.tokens, self.text.tokens))
            choice = self._fill(layers, rows + -rows % (len(self.devices) * config.train.accumulate), seconds)
            if choices and choice.loss > 1.02 * min(each.loss for each in choices):
                break
            choices.append(choice)
        return min(choices, key=lambda choice: choice.loss)

    def _settle(self) -> Choice:
        while (choice := self.best(self.seconds)).shape not in self.measured:
            if len(self.measured) >= MOST_TIMINGS:
                timed = (self._fill(*shape, self.seconds) for shape in self.measured)
                return min(timed, key=lambda choice: choice.loss)
            self._measure(choice.config)
        return choice

    def _config(self, layers: int, *settings: str) -> Config:
        """The user's overrides come last, so they hold."""
        return at_depth(layers, [*self.text.settings, *settings, *self.overrides])

    def _fill(self, layers: int, batch_size: int, seconds: float) -> Choice:
        """The longest run of this shape that fits the time."""
        settings = [f"train.batch_size={batch_size}"]
        config, text = self._config(layers, *settings), self.text
        step_tokens = config.train.batch_size * config.model.context
        nearest = self._nearest(config)
        timing = replace(
            nearest.timing, step_seconds=nearest.timing.step_seconds * _step_work(config) / nearest.step_work
        )
        evaluation = timing.validation_seconds(config, text.validation_tokens)
        evaluations = min(max(int(EVALUATION_BUDGET * seconds / (evaluation or 1e-9)), 1), 10)
        steps = (seconds - timing.overhead_seconds - evaluations * evaluation) / timing.step_seconds
        if "eval.every" in keys_of(self.overrides):
            step_seconds = timing.step_seconds + evaluation / (config.eval.every or math.inf)
            steps = (seconds - timing.overhead_seconds - evaluation) / step_seconds
        steps = int(max(min(steps, law.MOST_EPOCHS * text.tokens / step_tokens), FEWEST_STEPS))
        tokens, weights = steps * step_tokens, scaling.multiplied_weights(config.model)
        if own := self.measured.get(Shape(config.model.layers, config.train.batch_size)):
            settings.append(f"train.accumulate={own.accumulate}")
        settings += [f"train.steps={steps}", f"eval.every={-(-steps // evaluations)}"]
        optimizer, epochs = (config := self._config(layers, *settings)).optimizer, tokens / text.tokens
        decay = epochs > 1 and law.weight_decay_for_repeats(weights, text.tokens, epochs, steps, optimizer.lr)
        if decay > optimizer.weight_decay:
            config = self._config(layers, *settings, f"optimizer.weight_decay={decay:.2g}")
        duration = timing.duration(config, steps, text.validation_tokens)
        loss = law.relative_loss(weights, tokens, text.tokens) * max(duration / seconds, 1)
        return Choice(config, epochs, duration, loss)

    def _nearest(self, config: Config) -> Measurement:
        def distance(shape: Shape) -> tuple[float, float]:
            return abs(shape.layers - config.model.layers), abs(math.log(shape.batch_size / config.train.batch_size))

        return self.measured[min(self.measured, key=distance)]

    def _measure(self, config: Config, is_final: bool = False) -> None:
        """With as few micro-batches as fit in memory. The final timing is longer, as a machine's speed drifts."""
        seconds = min(self.seconds / 20, 40) if is_final else min(self.seconds / 100, 4)
        rows, first = config.train.batch_size // len(self.devices), config.train.accumulate
        more = [] if "train.accumulate" in keys_of(self.overrides) else range(first + 1, rows + 1)
        for count in (first, *(count for count in more if rows % count == 0)):
            plan = self._plan(config.with_settings({"train.accumulate": count}))
            limit = MEMORY_SHARE * (memory_limit(self.devices[0], sharing=plan.mesh.size) or math.inf)
            if bytes_per_device(plan.abstract_state) > limit:
                break
            if (step_bytes(plan) or math.inf) <= limit:
                timing, model = time_steps(plan, seconds), config.model
                speed = config.train.batch_size * model.context / timing.step_seconds
                log.info(f"Depth {model.layers} with batches of {config.train.batch_size}: {speed:,.0f} tokens/s.")
                self.measured[Shape(model.layers, config.train.batch_size)] = Measurement(
                    timing, count, _step_work(config)
                )
                return
        if not self.measured or config.model.layers >= self.too_deep:
            raise OutOfMemoryError(f"A model of {config.model.layers} layers doesn't fit in memory. Set a smaller one.")
        log.info(f"Depth {config.model.layers} doesn't fit in memory.")
        self.too_deep = config.model.layers

    def _plan(self, config: Config) -> TrainingPlan:
        plan, has_records = TrainingPlan.planned(config, self.devices), self.text.has_records
        return replace(
            plan, compute=choose_for_run(with_records(config, has_records), plan.mesh), has_records=has_records
        )

    def _guess_text(self) -> Text:
        data = self.given.data
        training, validation = ([file.size for each in own for file in each.files] for own in resolve_sources(data))
        tokens = UNKNOWN_TOKENS if None in training else sum(filter(None, training)) / BYTES_PER_TOKEN
        tokens = max(min(tokens, data.max_tokens or math.inf), 1)
        held_out = min(data.validation_fraction * tokens, MOST_VALIDATION_TOKENS)
        return Text(tokens, sum(filter(None, validation)) / BYTES_PER_TOKEN or held_out)

    def _read_text(self, choice: Choice, size: float) -> None:
        """It builds the run's token cache, of no more text than the run can use. `size` is the guessed tokens."""
        layers, settings = choice.shape.layers, []
        if size > (limit := max(2 * choice.tokens, LEAST_TOKEN_LIMIT)):
            settings.append(f"data.max_tokens={limit}")
        data = self.given.data
        if min(size, limit) * data.validation_fraction > MOST_VALIDATION_TOKENS and not data.validation:
            settings.append(f"data.validation_fraction={MOST_VALIDATION_TOKENS / min(size, limit):.2g}")
        had_records, self.text = self.text.has_records, self.text._replace(settings=tuple(settings))
        start = warm_start.resolve(self._config(layers))
        corpus = prepare_for(start.config, "text", None, None)
        config, corpus = fit_context(start, corpus, make_mesh(start.config, self.devices), None)
        context = config.model.context
        training_rows(corpus, context, config.train.batch_size, seed=0)  # Refuses a corpus that is too small.
        settings += [f"model.context={context}"] * corpus.has_records
        self.text = Text(corpus.samples_per_epoch(context) * context, corpus.validation_tokens, tuple(settings), corpus)
        if corpus.has_records and not had_records:  # They need a mask, and maybe a longer context.
            self.measured.clear()
            self._measure(self._config(layers))


_vocab_size = functools.cache(planned_vocab_size)  # It may load a tokenizer.


def _step_work(config: Config) -> int:
    weights = scaling.active_weights(config.model) + config.model.width * _vocab_size(config.tokenizer)
    return weights * config.train.batch_size * config.model.context
