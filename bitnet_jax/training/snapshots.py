"""The model in training, packed as `load` would give it: for tasks, rollouts and the closing sample."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import jax

from bitnet_jax.config import EvalConfig
from bitnet_jax.core.model import Tree, with_entries
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.errors import BitnetError, InputError
from bitnet_jax.formats.run_folder import from_params, with_adapters
from bitnet_jax.inference.language_model import LanguageModel
from bitnet_jax.inference.loading import pack_model
from bitnet_jax.inference.tasks import Tasks, metrics_of
from bitnet_jax.lora.adapters import adapters_at, scaled_pairs
from bitnet_jax.lora.base import Base
from bitnet_jax.runs.metrics_log import Row
from bitnet_jax.training import hosts
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import warm_start
from bitnet_jax.weights.stored import Adapters, StoredModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshots:
    plan: TrainingPlan
    corpus: Corpus
    start: warm_start.WarmStart
    base: Base | None
    _rollout_base: list[LanguageModel] = dataclasses.field(default_factory=list)

    def of(self, params: Tree, as_trained: bool = False) -> LanguageModel:
        """Every host must call this, unless `params` are already on the host.

        With `as_trained` the samples are the policy's own: the head and the cache are rounded no more than in training,
        and the model's sampling defaults are off.
        """
        params = jax.tree.map(lambda leaf: hosts.to_host(leaf) if isinstance(leaf, jax.Array) else leaf, params)
        if not (self.base and as_trained) or self.plan.config.lora.ternary:
            return self._packed(params, as_trained)
        if not self._rollout_base:  # Only the adapters change from step to step.
            self._rollout_base.append(self._packed(params, as_trained))
        [model], config = self._rollout_base, self.plan.config
        layers = [scaled_pairs(adapters_at(config.model, params, at), config.lora) for at in range(config.model.layers)]
        old, adapters = model.weights["params"], jax.device_put(layers, self.plan.mesh.local_devices[0])
        blocks = tuple(with_entries(block, "adapter", own) for block, own in zip(old["blocks"], adapters, strict=True))
        return dataclasses.replace(model, weights={"params": old | {"blocks": blocks}})

    def _packed(self, params: Tree, as_trained: bool) -> LanguageModel:
        config, form = self.plan.config, self.plan.objective.data
        if self.base:
            adapters = Adapters(config.lora, params, self.base.identity)
            stored = with_adapters(self._source, config, form, adapters, self.corpus.tokenizer)
        else:
            stored = from_params(config.run.dir, config, form, params, self.corpus.tokenizer)
        stored = dataclasses.replace(stored, conventions=self.corpus.conventions)
        precision = "float32" if as_trained and self.plan.compute.precision == "float32" else "auto"
        head = "bfloat16" if as_trained and precision == "auto" and not stored.table_group else "auto"
        model = pack_model(
            stored, self.plan.mesh.local_devices[0], precision, head=head, repeatable=self.plan.compute.repeatable
        )
        return model.without_sampling_defaults() if as_trained else model

    @functools.cached_property
    def _source(self) -> StoredModel:
        return warm_start.source_of(self.start)


class _Interrupted(BitnetError):
    pass


def load_tasks(config: EvalConfig) -> Tasks | None:
    """Before training starts, so that a wrong name or missing data shows at once."""
    if not config.tasks:
        return None
    try:
        return Tasks(config.tasks, limit=config.task_limit, apply_chat_template=config.task_chat)
    except InputError as error:
        raise InputError(f"eval.tasks: {error}") from error


def task_row(tasks: Tasks, model: LanguageModel, should_stop: Callable[[], bool]) -> Row | None:
    """None if `should_stop` cut it short. Every host does all of the work, so they ask that in step."""

    def stop_if_asked() -> None:
        try:
            is_asked = should_stop()
        except Exception as error:  # The run's own, which must not pass for a task's.
            raise _Interrupted from error
        if is_asked:
            raise _Interrupted

    try:
        scores = tasks.score(model, with_errors=False, between=stop_if_asked)
    except _Interrupted as interruption:
        if interruption.__cause__:
            raise interruption.__cause__ from None
        return None
    except BitnetError as error:
        log.warning("This evaluation has no task scores, and training goes on. %s", error)
        return {}
    return {f"task/{task}/{metric}": value for task, metric, value, _ in metrics_of(scores)}
