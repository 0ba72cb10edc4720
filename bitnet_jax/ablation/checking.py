"""Checks every trial before any of them trains. It uses JAX, so it runs in a child process unless `in_process` is set.

As a program, it reads the trials from the file that it is given, and replaces them with what it found.
"""

import dataclasses
import logging
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bitnet_jax.ablation.outcomes import ArmFacts
from bitnet_jax.ablation.plan import Trial, naming_arm
from bitnet_jax.backends.choosing import choose_for_run
from bitnet_jax.backends.grid import packed_bytes
from bitnet_jax.backends.placement import make_mesh
from bitnet_jax.backends.tensors import parameter_count
from bitnet_jax.config import Config
from bitnet_jax.config.schema import RULES
from bitnet_jax.core.objectives import OBJECTIVES
from bitnet_jax.core.quant import QUANTIZERS
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.pipeline import training_rows
from bitnet_jax.data.preparation import prepare_for
from bitnet_jax.data.sources import check_sources
from bitnet_jax.errors import BitnetError, InputError, exit_status_of, warn_once
from bitnet_jax.reporting.trackers.feeding import check_trackers
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.console import console_logging
from bitnet_jax.system.devices import find_devices
from bitnet_jax.system.storage import Location
from bitnet_jax.training import exports
from bitnet_jax.training.code import Code, code_of, edits_since
from bitnet_jax.training.monitoring.rates import training_flops
from bitnet_jax.training.objectives import objective_of
from bitnet_jax.training.optimizers import OPTIMIZERS, make_schedule
from bitnet_jax.training.startup import checks, resume, warm_start
from bitnet_jax.training.startup.context import fit_context
from bitnet_jax.training.teacher import check_vocabulary, open_teacher

log = logging.getLogger(__name__)


def check_trials(trials: Sequence[Trial]) -> dict[str, ArmFacts]:
    """Refuse any arm that couldn't start or resume. Builds the token cache that the runs share."""
    arms: dict[str, list[Trial]] = {}
    for trial in trials:
        arms.setdefault(trial.arm, []).append(trial)
    for arm, (first, *_) in arms.items():
        with naming_arm(arm):
            config = first.config
            check_sources(config.data)
            check_trackers(config)
            OPTIMIZERS.named(config.optimizer.name)
            QUANTIZERS.named(config.model.quantizer)
            OBJECTIVES.named(config.train.objective)
    corpora: dict[Any, Corpus] = {}
    facts = {}
    for arm, own in arms.items():
        with naming_arm(arm):
            facts[arm] = _check_arm(own, corpora)
    return facts


def _check_arm(trials: list[Trial], corpora: dict[Any, Corpus]) -> ArmFacts:
    start = _resolve(trials)
    config = start.config
    mesh = make_mesh(config, find_devices(config.run.device))
    choose_for_run(config, mesh)
    key: Any = config.data, config.tokenizer, start.tokenizer and start.tokenizer.fingerprint, str(start.conventions)
    key = *key, config.train.objective, config.grpo.max_new_tokens, config.grpo.reward
    if key not in corpora:
        corpora[key] = prepare_for(config, objective_of(config).data, start.tokenizer, start.text_conventions)
    teacher = open_teacher(config)
    config, corpus = fit_context(start, corpora[key], mesh, teacher)
    checks.require_validation(corpus, "An ablation")
    vocab_size = start.vocab_size or corpus.tokenizer.vocab_size
    if teacher:
        check_vocabulary(teacher, corpus.tokenizer, vocab_size)
    exports.check(config, corpus.tokenizer)
    steps = checks.count_steps(config, corpus)
    make_schedule(config.optimizer, steps)
    training_rows(corpus, config.model.context, config.train.batch_size, seed=0)
    code = code_of(config)
    for trial in trials:
        _check_folder(dataclasses.replace(config, run=trial.config.run), corpus, code)
    return ArmFacts(
        packed_bytes(config.model, vocab_size),
        corpus.tokenizer.fingerprint,
        str(corpus.fingerprint["validation_sha256"]),
        sum(stream.text_bytes for stream in corpus.validation.values()),
        parameter_count(config.model, vocab_size),
        training_flops(config, vocab_size),
        steps,
        bool(config.model.init_from or config.distill.teacher),
        f"{config.train.objective} {config.dpo.beta} {config.grpo.reward}",
        code,
    )


def _resolve(trials: list[Trial]) -> warm_start.WarmStart:
    """Branches that have all begun no longer need their parent."""
    config, folders = trials[0].config, [RunFolder(trial.folder) for trial in trials]
    have_begun = config.run.branch_from and all(folder.has_progress() for folder in folders)
    return warm_start.resolve(config, folders[0] if have_begun else None)


def _check_folder(config: Config, corpus: Corpus, code: Code) -> None:
    folder = RunFolder(Location.of(config.run.dir))
    folder.refuse_foreign_content()
    if not folder.has_progress():
        return
    changes = resume.changed_settings(folder.read_config(), config)
    # Training allows more, such as a new length, but that would be another arm.
    differences = [change for key, change in changes.items() if RULES[key].change != "free" and key != "tokenizer.path"]
    record = folder.read_record()
    if (record.data, record.tokenizer) != (corpus.fingerprint, corpus.tokenizer.fingerprint):
        differences += [change for key, change in changes.items() if key.startswith(("data.", "tokenizer.path"))]
        differences.append("the tokens of its text differ")
    if edits := edits_since([each for each in record.code if each["release"] == code["release"]], code):
        differences.append(f"the code has changed: {edits}")
    elif not record.code or edits_since(record.code, code):
        warn_once(
            log, "Another release of bitnet_jax or Python trained some runs, so an edit since then can't be seen."
        )
    if differences:
        raise InputError(
            f"{folder.root} was trained differently:"
            + "".join(f"\n  {difference}" for difference in differences)
            + "\nNothing was changed. Undo the difference, give the arm a new name, or set another dir."
        )


def _main(file: Path) -> int:
    try:
        with console_logging():
            file.write_bytes(pickle.dumps(check_trials(pickle.loads(file.read_bytes()))))
    except BitnetError as error:
        file.write_bytes(pickle.dumps(error))
    return 0


if __name__ == "__main__":
    sys.exit(exit_status_of(lambda: _main(Path(sys.argv[1]))))
