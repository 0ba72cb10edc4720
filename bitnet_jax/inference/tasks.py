"""lm-evaluation-harness's tasks: loading them once, and scoring any number of models on them."""

import contextlib
import difflib
import logging
import math
import os
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bitnet_jax.errors import BitnetError, InputError, import_extra
from bitnet_jax.inference.language_model import LanguageModel
from bitnet_jax.inference.sampling import count_of

log = logging.getLogger(__name__)

TASKS_VARIABLE = "BITNET_JAX_TASKS"
_HARNESS_SEED = 1234
_LOG_EVERY_SECONDS = 30
_RESAMPLES = 1000
"""For standard errors with no formula. The harness's 100,000 take minutes in one process."""
_REPORTED = ("results", "n-shot", "n-samples", "versions", "higher_is_better", "samples")


class TaskError(InputError):
    """The harness, or a task's own code, failed."""


class Tasks:
    """A task can hold code, so a folder of them is named here or in BITNET_JAX_TASKS, and never in a config."""

    def __init__(
        self,
        names: Sequence[str],
        include_path: Sequence[str] = (),
        *,
        limit: int | None = None,
        num_fewshot: int | None = None,
        apply_chat_template: bool = False,
    ) -> None:
        names, include_path = ([each] if isinstance(each, str) else [*each] for each in (names, include_path))
        if not names:
            raise InputError("No task is named. Name some, as in hellaswag,arc_easy.")
        self._limit = None if limit is None else count_of("limit", limit, 1)
        shots = None if num_fewshot is None else count_of("num_fewshot", num_fewshot, 0)
        self._in_chat = apply_chat_template
        folders = [*include_path, *filter(None, os.environ.get(TASKS_VARIABLE, "").split(os.pathsep))]
        self._loaded = _load(names, [Path(folder).expanduser() for folder in folders])
        for name, task in self._loaded["tasks"].items():
            own = task.get_config("num_fewshot")
            if shots and own == 0:
                log.warning("%s is defined without examples, so it gets none.", name)
            task.set_config("num_fewshot", (own or 0) if shots is None or own == 0 else shots)

    def score(
        self,
        model: LanguageModel,
        *,
        with_samples: bool = False,
        with_errors: bool = True,
        between: Callable[[], object] = lambda: None,
    ) -> dict[str, Any]:
        """As in the harness: "results" has each task's metrics. `between` is called every so many requests."""
        from bitnet_jax.inference.harness import HarnessModel

        due = time.monotonic() + _LOG_EVERY_SECONDS

        def report(done: int, total: int) -> None:
            nonlocal due
            between()
            if time.monotonic() >= due:
                due = time.monotonic() + _LOG_EVERY_SECONDS
                log.info(f"Tasks: {done:,} of {total:,} requests.")

        with _in_the_harness("Scoring the tasks"):
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(_HARNESS_SEED)
            found = import_extra("lm_eval.evaluator", "eval", "Scoring tasks").evaluate(
                HarnessModel(model, report),
                self._loaded,
                limit=self._limit,
                bootstrap_iters=_RESAMPLES if with_errors else 0,
                log_samples=with_samples,
                apply_chat_template=self._in_chat,
                fewshot_as_multiturn=self._in_chat,
            )
        return {key: found[key] for key in _REPORTED if key in found}


def metrics_of(scores: dict[str, Any]) -> Iterator[tuple[str, str, float, float | None]]:
    """(task, metric, value, standard error). A metric's name includes its filter, if the task has one."""
    for task, results in scores["results"].items():
        for key, value in results.items():
            metric, _, chosen = key.partition(",")
            if chosen and not metric.endswith("_stderr") and isinstance(value, int | float | np.number):
                error = results.get(f"{metric}_stderr,{chosen}")
                error = error if isinstance(error, float) and math.isfinite(error) else None
                yield task, key.removesuffix(",none"), float(value), error


def _load(names: list[str], folders: list[Path]) -> dict[str, Any]:
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder} isn't a folder. Name the folder that holds your tasks' YAML files.")
    manager_of = import_extra("lm_eval.tasks", "eval", "Scoring tasks").TaskManager
    with _in_the_harness("Listing the tasks"):
        manager = manager_of(include_path=folders, include_defaults=False)
        # Listing the harness's own thousands takes seconds, and a group may need them.
        if not set(names) <= set(manager.all_subtasks):
            manager = manager_of(include_path=folders)
    matched = {name: manager.match_tasks([name]) for name in names}
    for name in (name for name, found in matched.items() if not found):
        guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, manager.all_tasks, 1))
        raise InputError(
            f"There is no task {name}.{guess} `lm-eval ls tasks` lists the harness's. Name a folder of your own with "
            f"--include-path, or in {TASKS_VARIABLE}."
        )
    with _in_the_harness(f"Loading {', '.join(names)}"):
        loaded = manager.load([*dict.fromkeys(task for found in matched.values() for task in found)])
    for name in (name for name, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)):
        raise InputError(f"{name} runs the code that a model writes. Run it from Python, with a HarnessModel.")
    return loaded


@contextlib.contextmanager
def _in_the_harness(action: str) -> Iterator[None]:
    """Tasks draw from the global generators, which the harness seeds like this, and some print."""
    states: Any = random.getstate(), np.random.get_state()
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # Or it forks to resample, which JAX's threads may not survive.
    random.seed(0)
    np.random.seed(_HARNESS_SEED)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except BitnetError:
        raise
    except Exception as error:
        raise TaskError(
            f"{action} fails with {type(error).__name__}: {error}. Check the task's file, and that its data is there."
        ) from error
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
