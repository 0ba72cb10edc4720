"""An unset `model.context` grows to hold the records, as far as the model and the device's memory allow."""

import dataclasses
import logging

from jax.sharding import Mesh

from bitnet_jax.backends.choosing import choose_for_run
from bitnet_jax.config import Config, override
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.preference_rows import with_preference_rows
from bitnet_jax.system.devices import memory_limit
from bitnet_jax.training import hosts
from bitnet_jax.training.objectives import objective_of
from bitnet_jax.training.plan import TrainingPlan, with_records
from bitnet_jax.training.runner import step_bytes
from bitnet_jax.training.startup.warm_start import WarmStart
from bitnet_jax.weights.stored import StoredModel

log = logging.getLogger(__name__)

LONGEST_FROM_SCRATCH = 4096
CONTEXT_MULTIPLE = 128
"""Every attention back end takes it."""
MEMORY_SHARE = 0.7
"""Of a device, for the step. Evaluating and saving need the rest."""


def fit_context(
    start: WarmStart, corpus: Corpus, mesh: Mesh | None, teacher: StoredModel | None
) -> tuple[Config, Corpus]:
    """Without a `mesh`, memory sets no limit."""
    config = start.config
    if "model.context" not in start.unset or config.data.long_records == "drop":
        return config, corpus
    longest = start.source_context or LONGEST_FROM_SCRATCH
    longest = min(longest, teacher.longest_context) if teacher else longest
    context = min(corpus.needed_context + -corpus.needed_context % CONTEXT_MULTIPLE, longest)
    while corpus.needed_context > config.model.context < context:
        grown = dataclasses.replace(config, model=dataclasses.replace(config.model, context=context))
        if mesh is None or _fits(grown, start.vocab_size or corpus.tokenizer.vocab_size, mesh, teacher):
            log.info(f"model.context grows to {context:,}, as the longest record needs {corpus.needed_context:,}.")
            config = grown
        else:
            log.info(f"A model.context of {context:,} doesn't fit in memory. A larger train.accumulate makes room.")
            context = context // 2 // CONTEXT_MULTIPLE * CONTEXT_MULTIPLE
    answer_tokens = config.grpo.max_new_tokens - (corpus.needed_context - config.model.context)
    is_shortened = config.model.context // 4 <= answer_tokens < config.grpo.max_new_tokens
    if objective_of(config).data == "prompts" and "grpo.max_new_tokens" in start.unset and is_shortened:
        log.info(f"grpo.max_new_tokens is {answer_tokens}: the longest prompt leaves no more of the context.")
        config = override(config, [f"grpo.max_new_tokens={answer_tokens}"])
        corpus = with_preference_rows(corpus, "prompts", answer_tokens)
    return config, corpus


def _fits(config: Config, vocab_size: int, mesh: Mesh, teacher: StoredModel | None) -> bool:
    limit = hosts.from_primary(lambda: memory_limit(mesh.local_devices[0], len(mesh.local_devices)))
    compute = choose_for_run(with_records(config, True), mesh)
    plan = TrainingPlan(config, vocab_size, config.known_steps or 1, mesh, compute, teacher=teacher, has_records=True)
    return limit is None or (step_bytes(plan) or limit) <= MEMORY_SHARE * limit
