"""`model.init_from`: the settings, tokenizer and first weights that a run takes from another model."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bitnet_jax.backends.tensors import (
    Tensor,
    active_weights,
    block_tensors,
    layers_with,
    outer_tensors,
    projection_shapes,
)
from bitnet_jax.config import Config, LoraConfig, ModelConfig, TokenizerConfig, checked, flatten
from bitnet_jax.config.architecture import LINEAR_SETTINGS
from bitnet_jax.config.data import SMALLEST_BPE_VOCABULARY
from bitnet_jax.config.loading import given_settings
from bitnet_jax.config.schema import FITTED_KEYS, MODEL_RULES
from bitnet_jax.core.model import Tree
from bitnet_jax.core.step import TrainState
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.data.tokenizers.pretrained import PretrainedTokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.formats import StoredModel
from bitnet_jax.formats.details import conventions_from_json, conventions_to_json
from bitnet_jax.formats.opening import LATENT_PREFIX, find_base, open_model
from bitnet_jax.lora.adapters import continued
from bitnet_jax.lora.identity import check_base
from bitnet_jax.lora.merging import merged, merged_into_latent
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.storage import Location
from bitnet_jax.training import hosts
from bitnet_jax.training.objectives import check_objective, objective_of, tuning_defaults
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import branching
from bitnet_jax.weights.continuing import first_weights, inherited_quantization, shares_learned, with_template
from bitnet_jax.weights.stored import BaseIdentity, MissingTensorError

log = logging.getLogger(__name__)

_INHERITED = {name: rules.inherit for name, rules in MODEL_RULES.items() if rules.inherit != "no"}
_BECOMES_FLOAT = (
    "Ternary weights can't hold the adapters of model.init_from, so this run trains a float model. To keep the ternary "
    "base and train the adapters further, set lora.rank."
)
_STAYS_TERNARY = (
    "The adapters of model.init_from are added to the latent weights, and rounding loses most of what they learned. "
    "To keep it, set lora.rank, or leave model.weights unset."
)


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """A config that is complete, and what comes with it. A run from scratch has only the config."""

    config: Config
    tokenizer: Tokenizer | None = None
    vocab_size: int | None = None
    conventions: dict[str, Any] | None = None
    source: StoredModel | None = None
    base: BaseIdentity | None = None
    """What a LoRA run that resumes was trained on."""
    source_context: int | None = None
    unset: frozenset[str] = frozenset()
    """Those of FITTED_KEYS that are still to be fitted to the records."""

    @property
    def text_conventions(self) -> Conventions | None:
        return None if self.conventions is None else conventions_from_json(self.conventions)


def resolve(config: Config, resumed: RunFolder | None = None) -> WarmStart:
    """Fill in what the config leaves to its source. A run that is `resumed` has all that, and needs no source."""
    if config.run.branch_from:
        config, run = branching.inherit(config, resumed)
        check_objective(config)
        return _taken_from(run, config)
    check_objective(config)
    given = given_settings(config)
    unset = frozenset(() if resumed else FITTED_KEYS) - given.keys()
    if (origin := config.model.init_from) is None:
        return WarmStart(config, unset=unset)
    if resumed is not None:
        inherited = {key: value for key, value in flatten(resumed.read_config()).items() if key not in given}
        return _taken_from(resumed, _with_default_targets(_with(config, inherited)))
    source = _open(origin, is_base=bool(config.lora.rank))
    if config.train.convert and not source.adapters:
        source = source.as_floats or source
    if source.adapters and source.config.weights == "ternary" and not config.lora.rank:
        log.warning(_STAYS_TERNARY if _stays_ternary(config) else _BECOMES_FLOAT)
    source = as_source(source, config)
    settings, conflicts = _model_settings(config, given, source)
    conflicts += _adapter_conflicts(config, source)
    tokenizer, tokenizer_settings, tokenizer_conflicts = _tokenizer(config, given, source)
    if conflicts := conflicts + tokenizer_conflicts:
        raise InputError(
            f"The config conflicts with model.init_from={origin}:"
            + "".join(f"\n  {conflict}" for conflict in conflicts)
            + "\nRemove these settings, and they are taken from the source."
        )
    resolved = _with(config, {key: value for key, value in (settings | tokenizer_settings).items() if key not in given})
    _announce(resolved := _with_default_targets(resolved), source)
    # A float model that is made ternary has much to learn again, so it keeps pretraining's settings.
    if (source.config.weights, resolved.model.weights, objective_of(config).data) != ("float", "ternary", "text"):
        resolved = _with_tuning_defaults(resolved, given)
    conventions = conventions_to_json(source.conventions)
    return WarmStart(resolved, tokenizer, source.vocab_size, conventions, source, None, source.longest_context, unset)


def as_source(stored: StoredModel, config: Config) -> StoredModel:
    """As a run starts from it: with the run's template, and unless that run is LoRA, with any adapters merged."""
    if stored.adapters and not config.lora.rank:
        stored = merged_into_latent(stored) if _stays_ternary(config) else merged(stored, all_floats=True)
    if stored.conventions.untrained_end is not None and not config.lora.rank:  # This run trains the embedding.
        stored = dataclasses.replace(stored, conventions=dataclasses.replace(stored.conventions, untrained_end=None))
    return with_template(stored, config.tokenizer.chat_template, is_frozen=bool(config.lora.rank))


def _with_default_targets(config: Config) -> Config:
    """LoRA's default targets name the plain block's projections. They stand for those that this model has."""
    lora, model = config.lora, config.model
    if not lora.rank or lora.targets != LoraConfig.targets:
        return config
    if _has_more_projections(model):
        lora = dataclasses.replace(lora, targets=tuple(projection_shapes(model)))
        log.info(f"LoRA adapts {', '.join(lora.targets)}.")
    if floats := model.float_projections * lora.ternary:
        log.info(f"lora.ternary leaves what isn't ternary as it is: {', '.join(floats)}.")
    return config.with_settings({"lora.targets": tuple(name for name in lora.targets if name not in floats)})


def _has_more_projections(model: ModelConfig) -> bool:
    return bool(model.layer_types or model.shared_ffn)


def _stays_ternary(config: Config) -> bool:
    return given_settings(config).get("model.weights") == "ternary"


def _with_tuning_defaults(config: Config, given: dict[str, Any]) -> Config:
    chosen = tuning_defaults(config, given, active_weights(config.model))
    shown = ("optimizer.lr", "optimizer.adamw_lr", "optimizer.schedule", "optimizer.weight_decay")
    if settings := " ".join(f"{key}={chosen[key]}" for key in shown if chosen.get(key) is not None):
        job = f"{config.train.objective} on {'LoRA' if config.lora.rank else 'the whole model'}"
        log.info(f"Chosen for {job} with {config.optimizer.name}, at this model's size: {settings}.")
    # Adapters can't move the router, and the rows of DPO and GRPO are mostly padding, which the loss would count.
    is_balanced = not config.lora.rank and objective_of(config).data == "text"
    if config.model.experts and not is_balanced and "model.balance_loss" not in given:
        log.info("This job has no balance loss, unless you set model.balance_loss.")
        chosen["model.balance_loss"] = 0.0
    return _with(config, chosen)


def _adapter_conflicts(config: Config, source: StoredModel) -> list[str]:
    if source.adapters is None:
        return []
    ours, theirs = config.lora, source.adapters.lora
    if ours.ternary:
        return ["lora.ternary: the source has float adapters, which ternary weights can't hold"]
    conflicts = [f"lora.rank: {ours.rank} in the config, below the source's {theirs.rank}"]
    conflicts *= (ours.rank or 0) < (theirs.rank or 0)
    is_expanded = ours.targets == LoraConfig.targets and _has_more_projections(source.config)
    targets = projection_shapes(source.config) if is_expanded else ours.targets
    return conflicts + [f"lora.targets: the source adapts {name} too" for name in theirs.targets if name not in targets]


def _taken_from(run: RunFolder, config: Config) -> WarmStart:
    record = run.read_record()
    tokenizer = run.read_tokenizer() if config.tokenizer == run.read_config().tokenizer else None
    base = BaseIdentity(**record.base) if record.base else None
    return WarmStart(
        config, tokenizer, record.vocab_size, record.conventions, base=base, source_context=record.source_context
    )


def _open(model: str, is_base: bool, identity: BaseIdentity | None = None) -> StoredModel:
    try:
        source = (find_base(model, identity) if identity else None) or open_model(model)
        if is_base:
            check_base(source)
        return source
    except InputError as error:
        raise InputError(f"model.init_from: {error}") from error


def _with(config: Config, settings: dict[str, Any]) -> Config:
    own = {key: value for key, value in settings.items() if key.startswith(("model.", "tokenizer.", "optimizer."))}
    return checked(dataclasses.replace(config.with_settings(own), implied=frozenset()))


def _model_settings(config: Config, given: dict[str, Any], source: StoredModel) -> tuple[dict[str, Any], list[str]]:
    theirs, conflicts = dataclasses.asdict(source.config) | {"kv_heads": source.config.kv_head_count}, []
    theirs["head_dim"] = source.config.changed_settings.get("head_dim")
    for name, inherit in _INHERITED.items():
        value = given.get(f"model.{name}", theirs[name])
        value = theirs["heads"] if (name, value) == ("kv_heads", None) else value
        expected = source.config.resolved[name] if name in ("head_dim", *LINEAR_SETTINGS) and value else theirs[name]
        may_change = inherit == "fixed_for_lora" or (inherit == "adds_weights" and expected == (name == "tie_head"))
        if value != expected and inherit != "default" and (config.lora.rank or not may_change):
            conflicts.append(f"model.{name}: {value} in the config, {expected} in the source")
    theirs |= inherited_quantization(source.config, given)
    # A published model's context is often far more than the batch size was chosen for.
    theirs["context"] = min(config.model.context, source.config.context)
    return {f"model.{name}": theirs[name] for name in _INHERITED}, conflicts


def _tokenizer(
    config: Config, given: dict[str, Any], source: StoredModel
) -> tuple[Tokenizer, dict[str, Any], list[str]]:
    tokenizer, wanted, origin = source.tokenizer, config.tokenizer, config.model.init_from
    run = RunFolder(Location.of(origin)) if origin and not origin.startswith(("hf://", LATENT_PREFIX)) else None
    theirs = run.read_config().tokenizer if run and run.is_run() else _settings_of(tokenizer, origin)
    settings = {f"tokenizer.{name}": value for name, value in vars(theirs).items() if "chat_template" not in name}
    if wanted.eos_token and isinstance(tokenizer, PretrainedTokenizer):
        if wanted.eos_token != tokenizer.eos_token:
            tokenizer = tokenizer.with_end(wanted.eos_token)
        settings["tokenizer.eos_token"] = wanted.eos_token
    if "tokenizer.path" in given and given.get("tokenizer.kind", "pretrained") == "pretrained" and wanted.path:
        if (wanted.path, wanted.eos_token) == (theirs.path, settings["tokenizer.eos_token"]):
            return tokenizer, settings, []
        named = fixed_tokenizer(dataclasses.replace(wanted, kind="pretrained"))
        if named is not None and named.token_bytes == tokenizer.token_bytes:
            return named, {"tokenizer.kind": "pretrained"}, []
        return tokenizer, {}, [f"tokenizer.path: {wanted.path} has other tokens than the source"]
    if wanted.eos_token and not isinstance(tokenizer, PretrainedTokenizer):
        return tokenizer, {}, [f"tokenizer.eos_token: the source's {tokenizer.kind} tokenizer has a fixed end of text"]
    conflicts = [
        f"{key}: {given[key]} in the config, {value} in the source"
        for key, value in settings.items()
        if given.get(key, value) != value
    ]
    return tokenizer, settings, conflicts


def _settings_of(tokenizer: Tokenizer, origin: str | None) -> TokenizerConfig:
    if tokenizer.kind == "bpe":
        return TokenizerConfig("bpe", max(tokenizer.vocab_size, SMALLEST_BPE_VOCABULARY))
    return TokenizerConfig(tokenizer.kind, path=origin if tokenizer.kind == "pretrained" else None)  # type: ignore[arg-type]


def _announce(config: Config, source: StoredModel) -> None:
    weights = "frozen base" if config.lora.rank else "first weights"
    weights += " with its adapters" * bool(source.adapters)
    log.info("The shape, the tokenizer and the %s come from %s.", weights, source.origin)
    for name in [name for name, inherit in _INHERITED.items() if inherit != "fixed"]:
        if (old := getattr(source.config, name)) != (new := getattr(config.model, name)):
            log.info("model.%s is %s, where the source has %s.", name, new, old)
    if source.table_group and not config.lora.rank:
        log.info("Its embedding and head are ternary, and train as floats. LoRA would leave them as they are.")
    if config.model.weights == source.config.weights == "float" and not config.lora.rank:
        log.info("Its weights are floats, and stay so. To make them ternary, set model.weights=ternary.")


def first_state(plan: TrainingPlan, start: WarmStart) -> TrainState:
    if not plan.config.lora.rank:
        abstract = plan.abstract_state.params
        return plan.state_around(hosts.on_every_host(partial(first_params, start, abstract, plan.new_parameter)))
    state, trained = plan.new_state(), source_of(start).adapters
    if trained is None:
        return state
    params = continued(state.params, plan.config.lora, trained.params, trained.lora)
    return state._replace(params=jax.device_put(params, plan.state_shardings.params))


def first_params(start: WarmStart, abstract: Tree, fresh: Callable[[tuple[str, ...]], jax.Array]) -> Tree:
    """Shaped and sharded like `abstract`. The host holds one array at a time, and a device only its share.

    A tensor that the source lacks comes from `fresh`, by its path.
    """
    model, source = start.config.model, source_of(start)
    tensors = {
        tensor.path: tensor for kind in ("table", "float") for tensor in outer_tensors(model, source.vocab_size, kind)
    }
    tensors |= {
        ("blocks", *tensor.path): tensor for kind in ("projection", "float") for tensor in block_tensors(model, kind)
    }
    # The rest are the quantizer's. Those that are left out start from the weights, in `TrainingPlan.state_around`.
    leaves = flatten_dict(abstract)
    owners = {path: "/".join(path[1 : path.index("quantizer")]) for path in leaves if path not in tensors}
    learned = [path for path, name in owners.items() if shares_learned(source.config, model, name)]
    learned *= not source.merged_adapters  # What the base's quantizer learned suits only the base's latent weights.
    tensors |= {path: Tensor("float", path[1:], leaves[path].shape[1:]) for path in learned}

    def read(tensor: Tensor, layer: int | None) -> np.ndarray:
        if tensor.kind == "table":
            return source.table("embedding" if source.config.tie_head else tensor.name, slice(None))
        if tensor.kind == "projection" and layer is not None:
            return first_weights(source, model, layer, tensor.name)
        return source.gain(layer, tensor.name)

    def place(path: tuple[str, ...], leaf: jax.ShapeDtypeStruct) -> jax.Array:
        whole = np.empty(leaf.shape, np.float32)
        try:
            for row, layer in enumerate(layers_with(model, path[1]) if path[0] == "blocks" else [None]):
                whole[... if layer is None else row] = read(tensors[path], layer)
        except MissingTensorError:
            log.info("The source has no %s, so that starts as in a new model.", tensors[path].name)
            return fresh(path)
        # Copies, as a step overwrites its state, and a CPU device may share memory with NumPy.
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda index: whole[index].copy())

    return unflatten_dict({path: place(path, leaf) for path, leaf in leaves.items() if path in tensors})


def source_of(start: WarmStart) -> StoredModel:
    """A resumed run opens it again only as LoRA's base, or if it stopped before its first checkpoint."""
    if start.source:
        return start.source
    model = start.config.model.init_from
    if model and start.config.lora.rank:  # It may have moved, with its tokenizer. Its fingerprint identifies it.
        return _open(model, is_base=True, identity=start.base)
    again = resolve(start.config)
    assert again.source and again.tokenizer
    if (
        again.vocab_size != start.vocab_size
        or again.tokenizer.token_bytes != (start.tokenizer or again.tokenizer).token_bytes
    ):
        raise InputError(f"{model} has changed since this run began. Set run.dir to start a new run.")
    return again.source
