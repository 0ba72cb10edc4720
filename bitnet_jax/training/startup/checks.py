"""The checks and notices between a config and its first step."""

import logging
import math

import jax

from bitnet_jax.backends.kernels.library import thread_count
from bitnet_jax.config import Config
from bitnet_jax.core.objectives import Batch
from bitnet_jax.core.step import TrainState
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.prompts import require_scored_text
from bitnet_jax.errors import InputError
from bitnet_jax.runs.manifest import CheckpointFolder
from bitnet_jax.runs.parent import parent_and_step
from bitnet_jax.system.devices import describe_devices, devices_of
from bitnet_jax.training.objectives import objective_of, rows_per_step
from bitnet_jax.training.optimizers import warmup_steps
from bitnet_jax.training.plan import TrainingPlan

log = logging.getLogger(__name__)


def require_validation(corpus: Corpus, what: str) -> None:
    if not corpus.validation_tokens:
        raise InputError(
            f"{what} needs validation text, and there is none. Raise data.validation_fraction, or set data.validation."
        )


def count_steps(config: Config, corpus: Corpus, data_start: int = 0) -> int:
    """Epochs count from `data_start`, the step at which a branch took up this text."""
    train = config.train
    if config.eval.patience:
        require_validation(corpus, "eval.patience")
    for role, streams in (("training", corpus.train), ("validation", corpus.validation)):
        for name, stream in streams.items():
            if len(stream) and objective_of(config).data != "prompts":
                require_scored_text(stream, corpus.tokenizer, f"The {role} text ({name})")
    corpus.report_long_records(config.model.context)
    samples = (train.epochs or 0) * corpus.samples_per_epoch(config.model.context)
    steps = config.known_steps or data_start + math.ceil(samples / rows_per_step(config))
    if steps >= 2**31:
        length = "train.tokens" if train.tokens else "train.epochs"
        raise InputError(f"{length} comes to {steps:,} steps, and the most is 2^31 - 1. Lower it.")
    if config.steps_until_ternary >= steps:
        raise InputError(
            f"train.float_steps and train.ramp_steps take up all {steps} steps, so none would be ternary. Lower them."
        )
    return steps


def announce(plan: TrainingPlan, corpus: Corpus, first_step: int, data_start: int = 0) -> None:
    config, steps = plan.config, plan.total_steps
    tokens_per_step = config.train.batch_size * config.model.context
    trained, scored, held_out = corpus.token_counts(config.model.context).values()
    kind = f"in adapters of rank {config.lora.rank}" if config.lora.rank else f"{config.model.weights} weights"
    log.info(
        f"Model: {plan.parameter_count:,} parameters, {kind}, vocabulary "
        f"{plan.vocab_size:,}. Data: {trained:,} training and {held_out:,} validation tokens."
        + f" The loss covers {scored:,} of the training tokens."
        * (0 < scored < trained)
    )
    start = f"Resuming at step {first_step:,} of {steps:,}" if first_step else f"Starting {steps:,} steps"
    epochs = (steps - data_start) * rows_per_step(config) / corpus.samples_per_epoch(config.model.context)
    log.info(f"{start}, {tokens_per_step:,} tokens each ({epochs:.2f} epochs).")
    if not held_out:
        log.info("With no validation text, nothing is evaluated, and the last checkpoint is the model.")
    if config.model.weights == "float" and (config.train.float_steps or config.train.ramp_steps):
        log.warning("train.float_steps and train.ramp_steps have no effect with model.weights=float.")
    if warmup_steps(config.optimizer, steps) >= steps:
        log.warning("The run ends before optimizer.warmup_steps, so it never reaches optimizer.lr.")
    # A forward pass costs about a third of a training step.
    is_long = held_out > 3 * (config.eval.every or 0) * tokens_per_step and plan.objective.data != "prompts"
    if config.eval.every and steps > config.eval.every and is_long:
        log.warning("Evaluation will take longer than training. Raise eval.every, or hold out less text.")


def warn_of_unkept_steps(plan: TrainingPlan, checkpoints: CheckpointFolder, first_step: int) -> None:
    """A branch says nothing of the steps before it, which the config that it shares with its parent may name."""
    run, wanted = plan.config.run, plan.config.checkpoint.keep_steps
    branch_step = (parent_and_step(run.branch_from)[1] or 0) if run.branch_from else 0
    if gone := [step for step in wanted if branch_step < step < first_step and step not in checkpoints.steps()]:
        log.warning("checkpoint.keep_steps comes too late for %s: the run has passed, and kept no checkpoint.", gone)
    if beyond := [step for step in wanted if step > plan.total_steps]:
        log.warning("The run ends at step %d, before %s of checkpoint.keep_steps.", plan.total_steps, beyond)


def prove_device(plan: TrainingPlan, matmuls: dict[str, int], state: TrainState, batch: Batch) -> None:
    """After a real step, say where its arrays are and what it multiplied."""
    jax.block_until_ready(state)
    devices, wanted = devices_of((state, batch)), plan.config.run.device
    if wanted != "auto" and {device.platform for device in devices} != {wanted}:
        raise InputError(
            f"run.device={wanted}, but the arrays are on {describe_devices(devices)}. Check JAX_PLATFORMS."
        )
    axes = ", ".join(f"{axis} {size}" for axis, size in plan.mesh.shape.items())
    log.info("Devices: %s%s.", describe_devices(devices), f", as a mesh of {axes}" if len(devices) > 1 else "")
    compute, held = plan.compute, " and ".join(f"{count} {dtype}" for dtype, count in matmuls.items())
    log.info("Precision: %s, with %s master weights.", compute.precision, jax.tree.leaves(state.params)[0].dtype)
    backward = compute.precision if compute.backward == "float" else compute.backward
    log.info(
        "Matmul path: %s (the step holds %s matmuls), with the backward pass in %s.", compute.matmul, held, backward
    )
    kernels = f" Native kernels: {compute.kernels}, on {thread_count()} threads." if compute.kernels else ""
    log.info("Attention: %s.%s", compute.attention, kernels)
