"""The other models that a run needs for as long as it trains: its teacher, LoRA's base and its reference."""

import dataclasses
import logging
from contextlib import ExitStack, closing
from functools import partial

from bitnet_jax.config import Config
from bitnet_jax.core.model import Tree
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.formats.dependency import Dependency, fingerprint_of, pin
from bitnet_jax.lora.base import Base
from bitnet_jax.lora.identity import check_same_base
from bitnet_jax.runs.folder import RunRecord
from bitnet_jax.training import hosts
from bitnet_jax.training.lora_runner import open_frozen_base
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import warm_start
from bitnet_jax.training.teacher import check_vocabulary, open_teacher

log = logging.getLogger(__name__)


def names_of(config: Config) -> tuple[str | None, str | None]:
    return config.distill.teacher, config.model.init_from if config.lora.rank else None


def open_dependencies(
    plan: TrainingPlan, start: warm_start.WarmStart, tokenizer: Tokenizer, record: RunRecord, resources: ExitStack
) -> tuple[TrainingPlan, Base | None, RunRecord]:
    """Open them as they were when the run began, pin their checkpoints, and note in `record` which they are."""
    config, base = plan.config, None
    teacher = plan.teacher or hosts.on_every_host(partial(open_teacher, config, record.teacher))
    if teacher:
        check_vocabulary(teacher, tokenizer, plan.vocab_size)
        if not (plan.teacher or record.teacher):
            log.warning("This run has no fingerprint of its teacher, so a change since it began would not show.")
        record = dataclasses.replace(record, teacher=record.teacher or fingerprint_of(teacher))
        hosts.from_primary(partial(pin, teacher, f"the teacher of {config.run.dir}"))
    if config.lora.rank:
        source = warm_start.source_of(start)
        base = resources.enter_context(closing(open_frozen_base(plan, source)))
        if start.base:
            fix = "Nothing was changed. Name that base in model.init_from, or set run.dir to start a new run."
            check_same_base(start.base, base.identity, fix)
        record = dataclasses.replace(record, base=dataclasses.asdict(base.identity))
        pin(source, f"the base of the adapters in {config.run.dir}")
    # New adapters' reference is their base. A branch may add GRPO's KL term later, so GRPO always notes its reference.
    has_own_reference = not config.lora.rank or (start.source and start.source.adapters)
    if plan.objective.data != "text" and has_own_reference and not record.reference:
        source = start.source or _reference(config).open(None)
        hosts.from_primary(partial(pin, source, f"the reference of {config.run.dir}"))
        record = dataclasses.replace(record, reference=fingerprint_of(source))
    return dataclasses.replace(plan, teacher=teacher), base, record


def reference_params(plan: TrainingPlan, start: warm_start.WarmStart, fingerprint: str | None) -> Tree:
    """The model as it was before the run's first step."""
    if plan.config.lora.rank and not fingerprint:  # New adapters change nothing, and the base has been checked.
        return plan.new_state().params
    source = start.source or hosts.on_every_host(partial(_reference(start.config).open, fingerprint))
    return warm_start.first_state(plan, dataclasses.replace(start, source=source)).params


def _reference(config: Config) -> Dependency:
    prepare = partial(warm_start.as_source, config=config)
    return Dependency("model.init_from", str(config.model.init_from), "reference", prepare)
