"""From a complete config to its program, its corpus and its first state. Nothing is written to a run folder."""

import dataclasses
import logging
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from bitnet_jax.backends.choosing import Compute, choose_for_run
from bitnet_jax.config import Config
from bitnet_jax.config.conversion import USUAL_STEPS, USUAL_TOKENS, ConversionSettings
from bitnet_jax.conversion.layerwise import converted, draw_calibration, ternary_config
from bitnet_jax.core.step import TrainState
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.preparation import prepare_for
from bitnet_jax.data.tokenizer_loading import planned_vocab_size
from bitnet_jax.errors import InputError
from bitnet_jax.formats.details import conventions_to_json
from bitnet_jax.runs.folder import RunFolder, RunRecord
from bitnet_jax.runs.parent import Branch, open_parent
from bitnet_jax.system.devices import bytes_per_device, device_name, require_memory
from bitnet_jax.training import exports, hosts
from bitnet_jax.training.code import Code, code_of, edits_since
from bitnet_jax.training.plan import TrainingPlan, with_records
from bitnet_jax.training.startup import branching, checks, warm_start
from bitnet_jax.training.startup.context import fit_context
from bitnet_jax.training.teacher import check_vocabulary, open_teacher

log = logging.getLogger(__name__)


def plan_run(
    start: warm_start.WarmStart, mesh: Mesh, resumed: RunFolder | None = None
) -> tuple[TrainingPlan, Corpus, RunRecord]:
    """A run that is `resumed` is planned without its teacher, which it doesn't need if it has finished."""
    config, device = start.config, mesh.local_devices[0]
    saved = hosts.on_every_host(partial(read_shared_record, resumed)) if resumed else None
    parent = hosts.on_every_host(partial(open_parent, config.run)) if config.run.branch_from and not resumed else None
    if parent:
        saved = hosts.on_every_host(partial(branching.parent_record, config, parent))
    same_hardware = saved is not None and saved.hardware == device_name(device)
    kept = Compute(**saved.compute) if saved and same_hardware else None
    compute = choose_for_run(config, mesh, kept)

    # Preparing the data can take hours, so a model that can't fit or be exported is refused first.
    exports.check(config, start.tokenizer)
    teacher = None if resumed else hosts.on_every_host(partial(open_teacher, config, saved.teacher if saved else None))
    sketch = TrainingPlan(config, start.vocab_size or planned_vocab_size(config.tokenizer), 1, mesh, compute)
    require_memory(bytes_per_device(sketch.abstract_state), mesh, "weights and optimizer need")

    # A run keeps its own tokenizer: another SentencePiece release might train a different one.
    own = resumed.read_tokenizer() if resumed and config.tokenizer == resumed.read_config().tokenizer else None
    given = start.tokenizer or own, start.text_conventions, saved.data if saved else None
    prepare_corpus = partial(prepare_for, config, sketch.objective.data, *given)
    if jax.process_count() > 1 and config.data.is_cache_shared:
        with hosts.ending_together():  # One host builds the cache, for however long, and the others then find it.
            if hosts.is_primary():
                prepare_corpus()
    corpus = hosts.on_every_host(prepare_corpus)
    config, corpus = fit_context(start, corpus, mesh, teacher)
    if corpus.has_records:  # A kernel that takes no mask may have been chosen.
        compute = choose_for_run(with_records(config, True), mesh, kept)
    exports.check(config, corpus.tokenizer)
    branch = saved.branch if saved else None
    if parent and saved:
        data_start = branching.data_start(parent, saved, corpus.fingerprint)
        branch = dataclasses.asdict(Branch(parent.folder.root.url, parent.step, parent.files_crc32, data_start))
    steps = checks.count_steps(config, corpus, branch["data_start"] if branch else 0)
    if branch:
        branching.check_length(branch["step"], steps)
    record = RunRecord(
        corpus.fingerprint,
        corpus.tokenizer.fingerprint,
        steps,
        device_name(device),
        compute.summary,
        start.vocab_size,
        conventions_to_json(corpus.conventions),
        source_context=start.source_context,
        teacher=saved.teacher if saved else None,
        branch=branch,
        reference=saved.reference if saved else None,
        data_form=sketch.objective.data,
        code=_code_history(config, saved, is_resumed=bool(resumed)),
    )
    hosts.on_every_host(partial(_check_same_data, record.data, hosts.from_primary(lambda: record.data)))
    vocab_size = start.vocab_size or corpus.tokenizer.vocab_size
    if teacher:
        check_vocabulary(teacher, corpus.tokenizer, vocab_size)
    plan = TrainingPlan(config, vocab_size, steps, mesh, compute, corpus.tokenizer.eos_id, teacher, corpus.has_records)
    return dataclasses.replace(plan, untrained_end=corpus.conventions.untrained_end), corpus, record


def _code_history(config: Config, saved: RunRecord | None, is_resumed: bool) -> list[Code]:
    now, earlier = code_of(config), [*saved.code] if saved else []
    if edits := edits_since(earlier[-1:], now):
        whose = "this run" if is_resumed else "the parent"
        log.warning(
            f"The code has changed since {whose} was trained: {edits}. Its checkpoints hold what the earlier code "
            "learned. To compare the two, set run.dir to start a new run."
        )
    return earlier + [now] * bool(edits or not earlier) if is_resumed else [now]


def read_shared_record(folder: RunFolder) -> RunRecord:
    if not folder.is_run():
        raise InputError(f"This host can't see the run in {folder.root}. Put run.dir on shared storage or in a bucket.")
    return folder.read_record()


def _check_same_data(ours: dict[str, Any], primary: dict[str, Any]) -> None:
    if ours != primary:
        raise InputError("This host's data differs from the first host's. Give every host the same files and config.")


def first_state(plan: TrainingPlan, start: warm_start.WarmStart) -> TrainState:
    if plan.config.run.branch_from:
        raise InputError("Only training and ablations can use run.branch_from. Remove it.")
    return plan.new_state() if plan.config.model.init_from is None else warm_start.first_state(plan, start)


def converted_state(plan: TrainingPlan, start: warm_start.WarmStart, corpus: Corpus, folder: RunFolder) -> TrainState:
    if jax.process_count() > 1:
        raise InputError(
            "train.convert runs on one host. Run `bitnet-jax convert` first, name its output in model.init_from, and "
            "set train.convert=false."
        )
    source, settings = warm_start.source_of(start), ConversionSettings(minutes=0, seed=plan.config.run.seed)
    config = ternary_config(source, plan.config.model.scale_group)
    text = draw_calibration(corpus, plan.config.model, settings, USUAL_TOKENS)
    with tempfile.TemporaryDirectory() as if_in_a_bucket:
        work = (folder.root.local or Path(if_in_a_bucket)) / "converting"
        with converted(source, config, text, USUAL_STEPS, work) as (stored, before, after, _):
            log.info(f"Converting took the held-out loss from {before:.4f} to {after:.4f}.")
            return first_state(plan, dataclasses.replace(start, source=stored))
