"""The reference of DPO and GRPO: the model as it was before the run's first step."""

import dataclasses
from functools import partial

from bitnet_jax.config import Config
from bitnet_jax.errors import InputError
from bitnet_jax.formats import StoredModel
from bitnet_jax.formats.opening import find_pinned
from bitnet_jax.formats.run_folder import pin
from bitnet_jax.model import Tree
from bitnet_jax.training.distributed import hosts
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import warm_start
from bitnet_jax.training.teacher import teacher_fingerprint


def has_reference(config: Config) -> bool:
    return config.train.objective == "dpo" or bool(config.grpo.kl)


def fingerprint_reference(start: warm_start.WarmStart) -> str:
    """Also keeps it from being pruned, if it is a checkpoint of a run that goes on."""
    source = warm_start.source_of(_unbranched(start))
    hosts.from_primary(partial(pin, source, f"the reference of {start.config.run.dir}"))
    return teacher_fingerprint(source)


def reference_params(plan: TrainingPlan, start: warm_start.WarmStart, fingerprint: str | None) -> Tree:
    if plan.config.lora.rank and not fingerprint:  # New adapters change nothing, and the base has been checked.
        return plan.new_state().params
    source = start.source or hosts.on_every_host(partial(_reopen, _unbranched(start), fingerprint))
    return warm_start.first_state(plan, dataclasses.replace(start, source=source)).params


def _reopen(start: warm_start.WarmStart, fingerprint: str | None) -> StoredModel:
    name, as_source = str(start.config.model.init_from), partial(warm_start.as_source, config=start.config)
    try:
        if pinned := find_pinned(name, lambda stored: teacher_fingerprint(as_source(stored)) == fingerprint):
            return as_source(pinned)
        source = warm_start.source_of(start)
    except InputError as error:
        raise InputError(f"{name} is this run's reference, and must be restored there to go on. {error}") from error
    if teacher_fingerprint(source) != fingerprint:
        raise InputError(
            f"{name} is this run's reference, and has changed since the run began. Restore it, or set run.dir to "
            "start a new run."
        )
    return source


def _unbranched(start: warm_start.WarmStart) -> warm_start.WarmStart:
    """A branch has its parent's reference."""
    run = dataclasses.replace(start.config.run, branch_from=None)
    return dataclasses.replace(start, config=dataclasses.replace(start.config, run=run))
