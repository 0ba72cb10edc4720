"""From a run folder, or from master weights in memory, to a LanguageModel."""

import dataclasses
import logging
import os
from functools import partial

import jax

from bitnet_jax.config import Config
from bitnet_jax.data import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.hardware import Device, choose_compute, explain_out_of_memory
from bitnet_jax.inference.language_model import LanguageModel
from bitnet_jax.model import Transformer, Tree, init_params
from bitnet_jax.quant import quantize_weights
from bitnet_jax.runs.checkpoints import restore
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.manifest import DamagedCheckpointError, Shelf
from bitnet_jax.runs.storage import Location

log = logging.getLogger(__name__)

PRECISIONS = ("auto", "float32", "bfloat16", "float16")


def load(model: str | os.PathLike[str], checkpoint: str | int = "best", precision: str = "auto") -> LanguageModel:
    """Open a run folder at its "best" or "last" checkpoint, or at a step that it has kept."""
    if precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
    folder = RunFolder(Location.of(model))
    if not folder.is_run():
        problem = "has no run.json" if folder.root.exists() else "doesn't exist"
        raise InputError(f"{model} {problem}. Name the folder of a run, as in its run.dir.")
    config, tokenizer = folder.read_config(), folder.read_tokenizer()
    shelf = Shelf(folder.checkpoints)
    step = _find_step(shelf, checkpoint)
    shapes = jax.eval_shape(partial(init_params, Transformer(config.model, tokenizer.vocab_size)), jax.random.key(0))
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)
    with explain_out_of_memory("Load the model on a machine with more."):
        params = restore(shelf.folder(step), weights=shapes)["weights"]
        if jax.tree.map(lambda leaf: leaf.shape, params) != jax.tree.map(lambda leaf: leaf.shape, shapes):
            raise InputError(
                f"The model section of {folder.root / 'config.yaml'} doesn't fit the weights. Undo its edit."
            )
        return from_params(config, params, tokenizer, jax.local_devices()[0], precision)


def from_params(
    config: Config, params: Tree, tokenizer: Tokenizer, device: Device, precision: str = "auto"
) -> LanguageModel:
    """Put master weights on `device`, keeping only the int8 codes of each ternary projection."""
    shape = dataclasses.replace(config.model, matmul="auto", remat="none")
    if precision == "auto" and device.platform == "cpu":
        precision = "float32"  # XLA's CPU code gains nothing from bfloat16 a token at a time.
    blocks, ternary = dict(params["blocks"]), {}
    for name, layer in params["blocks"].items():
        if shape.weights == "ternary" and "kernel" in layer:
            ternary[name] = {"kernel": jax.jit(quantize_weights)(jax.device_put(blocks.pop(name)["kernel"], device))}
    variables = {"params": jax.device_put({**params, "blocks": blocks}, device), "ternary": {"blocks": ternary}}
    module = Transformer(shape, tokenizer.vocab_size, choose_compute(shape, precision, device))
    return LanguageModel(module, variables, tokenizer, config.data)


def _find_step(shelf: Shelf, checkpoint: str | int) -> int:
    """Never changes the folder, which a live run may be using."""
    steps = shelf.steps()
    if not steps:
        raise InputError(f"{shelf.root} holds no checkpoint yet. Let the run go on until it has saved one.")
    if checkpoint == "last":
        return _newest_intact(shelf, steps, verify_weights=True)
    if checkpoint == "best":
        best = shelf.progress(_newest_intact(shelf, steps, verify_weights=False))["best_step"]
        if best is None:
            log.warning("The run has not been evaluated yet, so its last checkpoint stands in for the best.")
            return _find_step(shelf, "last")
        checkpoint = best
    elif not str(checkpoint).isdecimal() or int(checkpoint) not in steps:
        raise InputError(f"checkpoint must be best, last or one of the steps {sorted(steps)}, not {checkpoint!r}.")
    try:
        shelf.verify(int(checkpoint), "weights/")
    except DamagedCheckpointError as damage:
        raise InputError(
            f"{shelf.folder(int(checkpoint))} is damaged ({damage}). Ask for another: last, or one of {sorted(steps)}."
        ) from None
    return int(checkpoint)


def _newest_intact(shelf: Shelf, steps: list[int], verify_weights: bool) -> int:
    for step in steps:
        try:
            shelf.verify(step, "weights/") if verify_weights else shelf.progress(step)
            return step
        except DamagedCheckpointError as damage:
            log.warning("Checkpoint %d is damaged (%s), so it is passed over.", step, damage)
    raise InputError(f"Every checkpoint in {shelf.root} is damaged. Restore the folder from a copy.")
