"""`train`: check the input, open or resume the run folder, run the loop and sum up."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import jax

from bitnet_jax.backends.placement import make_mesh
from bitnet_jax.config import Config, checked
from bitnet_jax.config.loading import as_begun
from bitnet_jax.core.model import Tree
from bitnet_jax.core.step import TrainState
from bitnet_jax.data.sources import check_sources
from bitnet_jax.errors import InputError
from bitnet_jax.inference.tasks import Tasks
from bitnet_jax.reporting.report import REPORT_FILE, report_on_ending
from bitnet_jax.reporting.terminal import show_progress
from bitnet_jax.reporting.trackers.feeding import Trackers, check_trackers, complete_trackers
from bitnet_jax.runs.checkpoints import CheckpointWriter, restore
from bitnet_jax.runs.folder import RunFolder, RunRecord
from bitnet_jax.runs.lock import Lock, lock_run
from bitnet_jax.runs.manifest import CheckpointFolder
from bitnet_jax.runs.metrics_log import Row, open_metrics
from bitnet_jax.system.compile_cache import caching_compiles
from bitnet_jax.system.console import console_logging
from bitnet_jax.system.devices import explain_out_of_memory, find_devices
from bitnet_jax.system.forks import refuse_forked_child
from bitnet_jax.system.signals import stop_for, stopping_on_signals
from bitnet_jax.system.storage import Location
from bitnet_jax.training import dependencies, exports, hosts
from bitnet_jax.training.examples.pairs import pair_examples
from bitnet_jax.training.examples.prompts import PromptExamples
from bitnet_jax.training.examples.text import TextExamples
from bitnet_jax.training.feed import BUCKET_THREADS, Feed
from bitnet_jax.training.loop import Loop
from bitnet_jax.training.monitoring.progress import Progress
from bitnet_jax.training.monitoring.result import RunResult, summarize
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.runner import make_runner
from bitnet_jax.training.snapshots import Snapshots, load_tasks, task_row
from bitnet_jax.training.startup import branching, checks, resume, warm_start
from bitnet_jax.training.startup.planning import converted_state, first_state, plan_run, read_shared_record
from bitnet_jax.training.startup.turn_end import with_untrained_end

log = logging.getLogger(__name__)

SAMPLE_TEMPERATURE = 0.7
SAMPLE_TOP_K = 40


@stopping_on_signals()
@hosts.ending_together()
def train(config: Config, on_metrics: Callable[[Row], None] | None = None) -> RunResult:
    """Train until `config` is done, resuming if its run.dir already holds the run.

    `on_metrics` receives each row of metrics.jsonl as it is written. After Ctrl-C or SIGTERM the run is saved, and
    then KeyboardInterrupt or SystemExit(143) is raised, so that a script of many runs stops too.
    """
    refuse_forked_child()
    config = checked(config)
    check_sources(config.data)
    folder = RunFolder(Location.of(config.run.dir))
    hosts.join_hosts(config.distributed)
    with console_logging():
        devices = find_devices(config.run.device)
        hosts.check_joined()
        hosts.from_primary(partial(check_trackers, config))
        resumed = folder if hosts.from_primary(folder.has_progress) else None
        if resumed:
            hosts.on_every_host(partial(read_shared_record, resumed))
            config = as_begun(config, resumed.read_config())
        start = hosts.on_every_host(partial(warm_start.resolve, config, resumed))
        config = start.config
        mesh = make_mesh(config, devices)
    quiet = not hosts.is_primary()
    with console_logging(quiet), explain_out_of_memory(), ExitStack() as to_the_end, ExitStack() as resources:
        to_the_end.enter_context(caching_compiles(config.run.compile_cache))
        lock = hosts.on_every_host(partial(_claim, folder, config, to_the_end))
        resuming = hosts.from_primary(folder.has_progress)
        plan, corpus, record = plan_run(start, mesh, folder if resuming else None)
        config, start = plan.config, dataclasses.replace(start, config=plan.config)
        plan.batches(corpus)  # Refuses a corpus that is too small before anything is written.
        saved, finished = (
            hosts.from_primary(partial(resume.take_up, folder, config, record)) if resuming else ({}, None)
        )
        base = None
        if not finished or dependencies.names_of(config) != dependencies.names_of(folder.read_config()):
            plan, base, record = dependencies.open_dependencies(plan, start, corpus.tokenizer, record, resources)
        if base and start.source:  # A run that has begun has its answer in its conventions.
            plan, corpus, record = with_untrained_end(plan, start, corpus, record, base)
        if finished:
            return _complete(folder, config, finished, lock)
        progress, tasks = Progress(**saved), hosts.on_every_host(partial(load_tasks, config.eval))
        hosts.from_primary(partial(exports.check_places, config, folder))
        if resuming:
            hosts.from_primary(partial(resume.go_on, folder, config, record, progress))
        else:
            hosts.from_primary(partial(folder.start, record, config, corpus.tokenizer))
        if config.run.branch_from and not progress.step:
            progress = Progress(**hosts.from_primary(partial(branching.take_checkpoint, folder, config, record)))
        return _run(Snapshots(plan, corpus, start, base), folder, lock, progress, tasks, on_metrics, resources)


def _claim(folder: RunFolder, config: Config, resources: ExitStack) -> Lock:
    if not hosts.is_primary():
        return Lock()
    folder.refuse_foreign_content()
    lock = lock_run(folder.root, force_lease=config.run.lock == "lease", take_over=config.run.take_over)
    held = resources.enter_context(lock)
    if folder.has_progress():
        resume.check_settings(folder, config)
    return held


def _complete(folder: RunFolder, config: Config, summary: dict[str, Any], lock: Lock) -> RunResult:
    """Write whatever a finished run still lacks."""
    exports.write(config, folder, summary["weights_sha256"], lock)
    if hosts.is_primary():
        complete_trackers(folder, config, summary)
        if not (folder.root / REPORT_FILE).exists():
            report_on_ending(folder, summary)
    return RunResult.of(folder.root, summary)


def _run(
    snapshots: Snapshots,
    folder: RunFolder,
    lock: Lock,
    progress: Progress,
    tasks: Tasks | None,
    on_metrics: Callable[[Row], None] | None,
    resources: ExitStack,
) -> RunResult:
    plan, corpus, start = snapshots.plan, snapshots.corpus, snapshots.start
    config, checkpoints = plan.config, CheckpointFolder(folder.checkpoints)
    record = hosts.on_every_host(partial(read_shared_record, folder))
    log.info("Run folder: %s", folder.root)
    checks.announce(plan, corpus, progress.step, record.data_start)
    checks.warn_of_unkept_steps(plan, checkpoints, progress.step)
    examples = _examples(snapshots, folder, record)
    threads = BUCKET_THREADS if config.data.is_cache_shared else 1
    feed = resources.enter_context(
        closing(Feed(examples.items()[progress.step - record.data_start :], threads=threads))
    )
    # A tune saves step 0, as its first best checkpoint.
    has_checkpoint = progress.step > 0 or hosts.from_primary(lambda: 0 in checkpoints.steps())
    if has_checkpoint:
        state = _restore_state(plan, checkpoints.folder(progress.step))
    else:
        state = converted_state(plan, start, corpus, folder) if config.train.convert else first_state(plan, start)

    metrics = trackers = None
    if hosts.is_primary():
        metrics = resources.enter_context(
            closing(
                open_metrics(
                    folder.metrics, step=progress.step, rows=progress.metrics_rows, crc32=progress.metrics_crc32
                )
            )
        )
        progress.metrics_rows, progress.metrics_crc32 = metrics.rows, metrics.crc32
        trackers = resources.enter_context(closing(Trackers(folder, config, plan.total_steps, metrics.rows)))

    def secure_metrics() -> None:
        lock.confirm()
        if metrics is not None:
            metrics.sync()

    def report(row: Row) -> None:
        show(row)
        if metrics is not None and trackers is not None and len(row) > 1:
            metrics.append(row)
            progress.metrics_crc32 = metrics.crc32
            trackers.write(row)
            if on_metrics is not None:
                on_metrics(row)

    stop_request = resources.enter_context(stopping_on_signals(defers=True))
    writer = CheckpointWriter(checkpoints, config.checkpoint, progress.step if has_checkpoint else None, secure_metrics)
    prove = partial(checks.prove_device, plan, examples.runner.matmuls)
    loop = Loop(examples, state, progress, feed, writer, lock, stop_request, report, prove)
    if tasks:
        loop.score_tasks = lambda params, should_stop: task_row(tasks, snapshots.of(params), should_stop)
    del state
    with closing(writer), show_progress(progress.step, plan.total_steps) as show:
        status = loop.run()

    params = jax.tree.map(hosts.to_host, loop.state.params)
    summary = summarize(status, plan, progress, writer.latest_step, params)

    def write_summary() -> None:
        secure_metrics()
        folder.write_summary(summary)

    hosts.from_primary(write_summary)
    if trackers is not None:
        trackers.summary = summary
    stop_signal = hosts.largest(loop.stop_signal or stop_request.signal_number)
    del loop, examples  # Frees the device for the sample.
    resources.close()
    result = RunResult.of(folder.root, summary)
    try:
        if stop_signal:
            log.info("Stopped at step %d, and saved. Run the same command to go on.", progress.step)
            raise stop_for(stop_signal)
        if status == "diverged":
            log.warning(describe_divergence(result))
            return result
        if result.best_step == 0:
            log.warning(
                "No checkpoint beats model.init_from on the validation data, so step 0 is the run's model. Lower "
                "optimizer.lr or train.steps. If the validation data doesn't show what was taught, as with facts to "
                "memorize, use the checkpoint `last`, or name other data in data.validation."
            )
        exports.write(config, folder, result.weights_sha256, lock)
        result = dataclasses.replace(result, sample=_sample(snapshots, params))
        return result
    finally:
        if hosts.is_primary() and folder.is_run():  # The run folder may have been renamed.
            report_on_ending(folder, summary, progress.metrics_rows, result.sample)


def _examples(snapshots: Snapshots, folder: RunFolder, record: RunRecord) -> TextExamples:
    plan, objective = snapshots.plan, snapshots.plan.objective
    text = TextExamples(plan, snapshots.corpus, make_runner(plan, snapshots.base), record.data_start)
    reference = partial(dependencies.reference_params, plan, snapshots.start, record.reference)
    if objective.data == "prompts":
        return PromptExamples(
            **vars(text), snapshots=snapshots, reference=reference() if objective.needs_reference else None
        )
    return pair_examples(text, reference, folder, record) if objective.data == "pairs" else text


def _restore_state(plan: TrainingPlan, checkpoint: Location) -> TrainState:
    target = plan.abstract_state
    stored = restore(checkpoint, weights=target.params, trainer=target._replace(params={}))
    return stored["trainer"]._replace(params=stored["weights"])


def describe_divergence(result: RunResult) -> str:
    checkpoint = f"The last good checkpoint is at step {result.checkpoint_step}"
    outcome = "go on from there" if result.checkpoint_step else "start over"
    return (
        f"The run diverged at step {result.step}: its loss keeps exploding or isn't finite ({result.skipped_updates} "
        f"updates skipped). {'No checkpoint had been saved' if result.checkpoint_step is None else checkpoint}. "
        f"Run the same command with a lower optimizer.lr to {outcome}"
        + (", or with train.precision=float32." if result.precision == "float16" else ".")
    )


def _sample(snapshots: Snapshots, params: Tree) -> str | None:
    config, run = snapshots.plan.config, snapshots.plan.config.run
    if not (run.sample_tokens and hosts.is_primary()):
        return None
    if config.streaming.tier != "resident":
        log.info("There is no sample, as generating needs the whole base in memory.")
        return None
    model = snapshots.of(params)
    prompt = run.sample_prompt
    try:
        model.tokenizer.encode(prompt)
    except InputError as error:
        log.warning("Sampling without run.sample_prompt. %s", error)
        prompt = ""
    try:
        options: Any = {"top_k": SAMPLE_TOP_K, "seed": run.seed, "stop_at_eos": False}
        if snapshots.corpus.is_for_chat:
            asked = model.renderer.render([{"role": "user", "content": prompt or "Hello"}], add_generation_prompt=True)
            [answer] = model.complete(
                [asked.ids], run.sample_tokens, SAMPLE_TEMPERATURE, **options | {"stop_at_eos": True}
            )
            return asked.text + model.renderer.spell(answer.ids[: -1 if answer.finish_reason == "end" else None])
        return prompt + model.generate(prompt, run.sample_tokens, SAMPLE_TEMPERATURE, **options)
    except InputError as error:
        log.warning("There is no sample. %s", error)
        return None
