"""The other models that a run needs for as long as it trains: its teacher, LoRA's base and its reference."""

import dataclasses
import logging
from contextlib import ExitStack, closing
from functools import partial

from bitnet_jax.config import Config
from bitnet_jax.data import Tokenizer
from bitnet_jax.formats.run_folder import pin
from bitnet_jax.lora.base import Base
from bitnet_jax.lora.identity import check_same_base
from bitnet_jax.runs.folder import RunRecord
from bitnet_jax.training.distributed import hosts
from bitnet_jax.training.lora_runner import open_frozen_base
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.preferences.reference import fingerprint_reference
from bitnet_jax.training.startup import warm_start
from bitnet_jax.training.teacher import check_vocabulary, open_teacher, teacher_fingerprint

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
        record = dataclasses.replace(record, teacher=record.teacher or teacher_fingerprint(teacher))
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
    if config.train.objective != "next_token" and has_own_reference and not record.reference:
        record = dataclasses.replace(record, reference=fingerprint_reference(start))
    return dataclasses.replace(plan, teacher=teacher), base, record
