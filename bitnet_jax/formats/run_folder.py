"""A run's checkpoint, or master weights in memory, as a StoredModel."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bitnet_jax.backends.tensors import init_params, layers_with
from bitnet_jax.config import Config, DataConfig, ModelConfig, flatten
from bitnet_jax.config.data import READING_KEYS
from bitnet_jax.config.schema import COMPUTE_SETTINGS
from bitnet_jax.core.model import Transformer, Tree, entries
from bitnet_jax.core.quant import Quantizer
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.formats.details import conventions_from_json
from bitnet_jax.lora.adapters import init_adapters
from bitnet_jax.lora.merging import merged_ternary
from bitnet_jax.migrations.configs import stamped_text
from bitnet_jax.runs.checkpoints import restore, saved_names
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.manifest import CheckpointFolder, DamagedCheckpointError
from bitnet_jax.system.recall import recalled
from bitnet_jax.weights.latent import from_latent
from bitnet_jax.weights.stored import Adapters, BaseIdentity, MissingTensorError, Projection, StoredModel

log = logging.getLogger(__name__)


def open_run(folder: RunFolder, checkpoint: str | int) -> StoredModel:
    """`checkpoint` is "best", "last", or a step that the run has kept."""
    config, tokenizer, record = _unedited_config(folder), folder.read_tokenizer(), folder.read_record()
    model = Transformer(config.model, record.vocab_size or tokenizer.vocab_size)
    checkpoints = CheckpointFolder(folder.checkpoints)
    step = _find_step(checkpoints, checkpoint)
    params = _restore_params(folder, step, init_params, model)
    stored = from_params(str(folder.root), config, record.data_form, params, tokenizer)
    stamp = hashlib.sha256(stamped_text(stored.config, checkpoints.checksums(step)).encode()).hexdigest()
    conventions = conventions_from_json(record.conventions or {})
    return dataclasses.replace(
        stored, conventions=conventions, stamp=stamp, checkpoint=step, source_context=record.source_context
    )


def open_adapted_run(
    folder: RunFolder, checkpoint: str | int, base: StoredModel, identity: BaseIdentity
) -> StoredModel:
    config = _unedited_config(folder)
    step = _find_step(CheckpointFolder(folder.checkpoints), checkpoint)
    params = _restore_params(folder, step, init_adapters, config.model, config.lora)
    record, adapters = folder.read_record(), Adapters(config.lora, params, identity)
    conventions = conventions_from_json(record.conventions or {})
    adapted = with_adapters(base, config, record.data_form, adapters, folder.read_tokenizer())
    if config.lora.ternary:
        checksums = CheckpointFolder(folder.checkpoints).checksums(step)
        stamp = hashlib.sha256(f"{identity.fingerprints} {config.lora} {checksums}".encode()).hexdigest()
        adapted = dataclasses.replace(adapted, stamp=stamp)
    return dataclasses.replace(adapted, origin=str(folder.root), conventions=conventions, checkpoint=step)


def with_adapters(
    base: StoredModel, config: Config, form: str, adapters: Adapters, tokenizer: Tokenizer
) -> StoredModel:
    model, base = _as_stored(config.model), dataclasses.replace(base, source_context=base.longest_context)
    adapted = dataclasses.replace(
        base, config=model, tokenizer=tokenizer, reading=_reading(config, form), adapters=adapters, merged_adapters=None
    )
    return merged_ternary(adapted) if config.lora.ternary else adapted


def _unedited_config(folder: RunFolder) -> Config:
    """The model is the one that run.json records. An edit to config.yaml that would describe another is refused."""

    def description(config: Config) -> dict[str, object]:
        reading = DataConfig(**{key: getattr(config.data, key) for key in READING_KEYS})
        return flatten(Config(model=_as_stored(config.model), lora=config.lora, data=reading))

    config = folder.read_config()
    recorded, written = description(config), description(folder.read_config_file())
    if edits := [f"{key} was {value}" for key, value in recorded.items() if written[key] != value]:
        raise InputError(f"{folder.root / 'config.yaml'} doesn't fit the weights: {', '.join(edits)}. Undo its edit.")
    return config


def _restore_params(folder: RunFolder, step: int, init: Callable[..., Tree], *settings: object) -> Tree:
    """Those that the checkpoint has. The model's code may have gained others since."""

    def trace() -> bytes:
        leaves = flatten_dict(jax.eval_shape(partial(init, *settings), jax.random.key(0)), sep=".")
        return json.dumps({name: [leaf.shape, leaf.dtype.name] for name, leaf in leaves.items()}).encode()

    checkpoint = CheckpointFolder(folder.checkpoints).folder(step)
    wanted, saved = json.loads(recalled(f"{init.__name__} {settings}", trace)), saved_names(checkpoint, "weights")
    shapes = {name: jax.ShapeDtypeStruct(*leaf) for name, leaf in wanted.items() if name in saved}
    if any(".quantizer." in name for name in set(wanted) ^ set(saved)):
        raise InputError(f"The quantizer has other parameters than {folder.root} was trained with. Undo its edit.")
    params = restore(checkpoint, weights=shapes)["weights"]
    if any(params[name].shape != leaf.shape for name, leaf in shapes.items()):
        raise InputError(f"The model section of {folder.root / 'config.yaml'} doesn't fit the weights. Undo its edit.")
    return unflatten_dict(params, sep=".")


def _reading(config: Config, form: str) -> DataConfig:
    """In pairs and prompts `text_key` names the prompt, which `eval` mustn't take for the text to score."""
    return config.data if form == "text" else dataclasses.replace(config.data, text_key=DataConfig.text_key)


def _as_stored(model: ModelConfig) -> ModelConfig:
    return dataclasses.replace(model, **{name: getattr(ModelConfig, name) for name in (*COMPUTE_SETTINGS, "init_from")})


def from_params(origin: str, config: Config, form: str, params: Tree, tokenizer: Tokenizer) -> StoredModel:
    by_name = {name.removesuffix("/gain"): array for name, array in flatten_dict(params, sep="/").items()}

    def gain(layer: int | None, name: str) -> np.ndarray:
        if (array := by_name.get(name if layer is None else f"blocks/{name}")) is None:
            raise MissingTensorError(name)
        return array if layer is None else array[layers_with(model, name).index(layer)]

    def projection(layer: int, name: str) -> Projection:
        latent_IO = gain(layer, f"{name}/kernel")
        if model.is_float(layer, name):
            return Projection(latent_IO, None)
        row = layers_with(model, name).index(layer)
        learned = jax.tree.map(lambda stacked: stacked[row], entries(params["blocks"], name).get("quantizer", {}))
        return from_latent(latent_IO, Quantizer.of(model), learned)

    model = _as_stored(config.model)
    return StoredModel(
        origin,
        model,
        len(params["embedding"]),
        tokenizer,
        lambda name, rows: gain(None, name)[rows],
        gain,
        projection,
        reading=_reading(config, form),
    )


def _find_step(checkpoints: CheckpointFolder, checkpoint: str | int) -> int:
    """Never changes the folder, which a live run may be using."""
    steps = checkpoints.steps()
    if not steps:
        raise InputError(
            f"{checkpoints.root} holds no checkpoint. Let the run go on until it saves one, or restore them."
        )
    if checkpoint == "last":
        return _newest_intact(checkpoints, steps, verify_weights=True)
    if checkpoint == "best":
        progress = checkpoints.progress(_newest_intact(checkpoints, steps, verify_weights=False))
        if progress["best_step"] is None:
            if not progress["evaluated_step"]:  # Otherwise it has no validation text, and never has a best one.
                log.warning("The run has not been evaluated yet, so its last checkpoint stands in for the best.")
            return _find_step(checkpoints, "last")
        checkpoint = progress["best_step"]
        if checkpoint == 0 < progress["step"]:
            log.warning(
                "The run's best checkpoint is step 0, which is model.init_from itself: no later one was better on the "
                "validation data. For the tuned weights, ask for the checkpoint `last`."
            )
    elif not str(checkpoint).isdecimal() or int(checkpoint) not in steps:
        raise InputError(f"checkpoint must be best, last or one of the steps {sorted(steps)}, not {checkpoint!r}.")
    try:
        checkpoints.verify(int(checkpoint), "weights/")
    except DamagedCheckpointError as damage:
        raise InputError(
            f"{checkpoints.folder(int(checkpoint))} is damaged ({damage}). Ask for last, or one of {sorted(steps)}."
        ) from None
    return int(checkpoint)


def _newest_intact(checkpoints: CheckpointFolder, steps: list[int], verify_weights: bool) -> int:
    for step in steps:
        try:
            checkpoints.verify(step, "weights/") if verify_weights else checkpoints.progress(step)
            return step
        except DamagedCheckpointError as damage:
            log.warning("Checkpoint %d is damaged (%s), so it is passed over.", step, damage)
    raise InputError(f"Every checkpoint in {checkpoints.root} is damaged. Restore the folder from a copy.")
