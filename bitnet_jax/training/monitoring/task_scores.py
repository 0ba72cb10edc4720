"""`eval.tasks`: the harness's scores at each of a run's evaluations."""

import logging
from collections.abc import Callable

from bitnet_jax.config import EvalConfig
from bitnet_jax.errors import BitnetError, InputError
from bitnet_jax.inference import LanguageModel
from bitnet_jax.inference.tasks import Tasks, metrics_of
from bitnet_jax.runs.metrics_log import Row

log = logging.getLogger(__name__)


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
