"""Every setting, with its type, default and range. docs/config.md says what each one does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, get_args

from bitnet_jax.config.data import DataConfig, TokenizerConfig, check_data
from bitnet_jax.config.fields import build, setting
from bitnet_jax.config.preferences import DpoConfig, GrpoConfig, ObjectiveName
from bitnet_jax.config.rope import RopeScaling, check_rope_scaling
from bitnet_jax.errors import InputError

ExportFormat = Literal["hf", "hf-latent", "gguf", "peft"]
EXPORT_FORMATS = get_args(ExportFormat)
QUANTIZER_SETTINGS = ("quantizer", "quantizer_options", "per_channel", "scale_group")
QUANTIZATION_SETTINGS = (*QUANTIZER_SETTINGS, "activation_bits", "float_layers", "float_projections")
"""The fields of ModelConfig that only a quantized model has a use for."""
_FIRST_RELEASE_FIELDS = 23

if TYPE_CHECKING:
    HeadSize = Any
else:
    HeadSize = int | None


class _WidthOverHeads(int):
    """A `head_dim` that was left unset. It reads as a number, yet follows a new width in `dataclasses.replace`."""

    def __deepcopy__(self, _: object) -> None:
        """So `dataclasses.asdict`, and with it a saved config, leaves it unset too."""


@dataclass(frozen=True)
class RunConfig:
    dir: str = "runs/default"
    seed: int = setting(0, at_least=0, below=2**31)
    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    lock: Literal["auto", "lease"] = "auto"
    take_over: bool = False
    compile_cache: bool = True
    sample_prompt: str = setting("", escapes=True)
    sample_tokens: int = setting(120, at_least=0)
    profile_steps: tuple[int, ...] = ()
    export: tuple[ExportFormat, ...] = ()
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    branch_from: str | None = None


@dataclass(frozen=True)
class ModelConfig:
    width: int = setting(256, at_least=2)
    layers: int = setting(4, at_least=1)
    heads: int = setting(4, at_least=1)
    kv_heads: int | None = setting(None, at_least=1)
    ffn: int = setting(768, at_least=1)
    context: int = setting(256, at_least=2)
    activation: Literal["silu", "relu2"] = "silu"
    weights: Literal["ternary", "float"] = "ternary"
    quantizer: str = "absmean"
    per_channel: bool = False
    activation_bits: int | None = setting(8, at_least=2, at_most=8)
    tie_head: bool = True
    dropout: float = setting(0.0, at_least=0, below=1)
    sub_norms: bool = True
    window: int | None = setting(None, at_least=1)
    document_mask: bool = False
    matmul: Literal["auto", "native", "fused", "int8", "fake", "float"] = "auto"
    backward: Literal["auto", "float", "int8"] = "auto"
    attention: Literal["auto", "native", "cudnn", "splash", "blockwise", "dense"] = "auto"
    remat: Literal["none", "full", "matmuls"] = "none"
    rope_base: float = setting(10_000.0, above=1)
    norm_eps: float = setting(1e-5, above=0)
    init_from: str | None = None
    # New fields go below, each with a default under which the model is what it was without it.
    scale_group: int | None = setting(None, at_least=2)
    quantizer_options: tuple[str, ...] = ()
    float_layers: tuple[int, ...] = ()
    float_projections: tuple[str, ...] = ()
    head_dim: HeadSize = setting(None, at_least=2)
    qk_norm: bool = False
    rope_scaling: RopeScaling | None = None

    def __post_init__(self) -> None:
        if self.head_dim is None or isinstance(self.head_dim, _WidthOverHeads):
            object.__setattr__(self, "head_dim", _WidthOverHeads(self.width // (self.heads or 1)))
        if isinstance(self.rope_scaling, Mapping):
            object.__setattr__(self, "rope_scaling", build(RopeScaling, self.rope_scaling, "model.rope_scaling."))

    def __deepcopy__(self, _: object) -> "ModelConfig":
        return self

    def __repr__(self) -> str:
        """Stored stamps hash this, so it names a field from after release 0.1.0 only if that is set."""
        shown = {each.name: getattr(self, each.name) for each in fields(self)[:_FIRST_RELEASE_FIELDS]}
        return f"ModelConfig({', '.join(f'{name}={value!r}' for name, value in (shown | self.later_settings).items())})"

    @property
    def later_settings(self) -> dict[str, Any]:
        """The fields from after release 0.1.0 that aren't at their defaults."""
        later = {each.name for each in fields(self)[_FIRST_RELEASE_FIELDS:]}
        return {name: value for name, value in self.changed_settings.items() if name in later}

    @property
    def changed_settings(self) -> dict[str, Any]:
        """The fields that aren't at their defaults, as values that JSON can hold."""
        values = {each.name: getattr(self, each.name) for each in fields(self)} | {
            "head_dim": None if self.attention_width == self.width else self.head_dim,
            "rope_scaling": self.rope_scaling and self.rope_scaling.settings,
        }
        return {name: value for name, value in values.items() if value != getattr(ModelConfig, name)}

    def is_float(self, layer: int, projection: str | None = None) -> bool:
        """Whether a whole layer, or one of its projections, is left unquantized."""
        is_chosen = layer in self.float_layers or layer - self.layers in self.float_layers
        return self.weights == "float" or is_chosen or projection in self.float_projections

    @property
    def attention_width(self) -> int:
        """Of all the query heads together."""
        return self.heads * self.head_dim

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = setting(1000, at_least=1, below=2**31)
    epochs: float | None = setting(None, above=0)
    batch_size: int = setting(16, at_least=1)
    accumulate: int = setting(1, at_least=1)
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    log_every: int = setting(10, at_least=1)
    data_wait_warning_ms: float = setting(1000.0, above=0)
    max_bad_steps: int = setting(25, at_least=1)
    deterministic: bool = True
    float_steps: int = setting(0, at_least=0)
    ramp_steps: int = setting(0, at_least=0)
    statistics_every: int = setting(100, at_least=0)
    convert: bool = False
    objective: ObjectiveName = "next_token"


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = "adamw"
    lr: float = setting(3e-3, above=0)
    warmup_steps: int | None = setting(None, at_least=0)
    schedule: Literal["cosine", "linear", "constant", "wsd", "two_stage"] = "cosine"
    decay_fraction: float | None = setting(None, above=0, at_most=1)
    adamw_lr: float | None = setting(None, above=0)
    final_lr_fraction: float = setting(0.02, at_least=0, at_most=1)
    weight_decay: float = setting(0.1, at_least=0)
    clip: float | None = setting(1.0, at_least=0)
    beta1: float = setting(0.9, at_least=0, below=1)
    beta2: float = setting(0.95, at_least=0, below=1)


@dataclass(frozen=True)
class DistillConfig:
    teacher: str | None = None
    weight: float = setting(0.5, above=0, at_most=1)
    temperature: float = setting(1.0, above=0)


@dataclass(frozen=True)
class LoraConfig:
    rank: int | None = setting(None, at_least=1)
    alpha: float | None = setting(None, above=0)
    targets: tuple[str, ...] = ("query", "key", "value", "output", "gate", "up", "down")

    @property
    def scale(self) -> float:
        """What an adapter's output is multiplied by."""
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


@dataclass(frozen=True)
class StreamingConfig:
    tier: Literal["resident", "host", "disk"] = "resident"
    folders: tuple[str, ...] = ()
    buffers: int | None = setting(None, at_least=1, at_most=64)
    io: Literal["auto", "direct", "buffered"] = "auto"
    verify: Literal["first", "always"] = "first"
    simulated_mb_per_second: float | None = setting(None, above=0)

    @property
    def drives(self) -> int:
        return max(len(self.folders), 1)

    @property
    def pool_size(self) -> int:
        """One layer in use, and a read-ahead of one more than there are drives."""
        return self.buffers or self.drives + 2


@dataclass(frozen=True)
class EvalConfig:
    every: int | None = setting(250, at_least=0)
    patience: int | None = setting(None, at_least=1)
    min_delta: float = setting(0.0, at_least=0)
    tasks: tuple[str, ...] = ()
    task_limit: int | None = setting(None, at_least=1)
    task_chat: bool = False


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int | None = setting(None, at_least=0)
    every_epochs: float | None = setting(None, at_least=0)
    every_minutes: float | None = setting(10.0, at_least=0)
    keep: int = setting(2, at_least=1)
    keep_steps: tuple[int, ...] = ()


@dataclass(frozen=True)
class MeshConfig:
    """Devices along each axis. One axis may be -1: all the devices that the others leave."""

    data: int = setting(-1, at_least=-1)
    fsdp: int = setting(1, at_least=-1)
    tensor: int = setting(1, at_least=-1)


@dataclass(frozen=True)
class DistributedConfig:
    mode: Literal["auto", "on", "off"] = "auto"
    coordinator: str | None = None
    processes: int | None = setting(None, at_least=1)
    process_id: int | None = setting(None, at_least=0)


@dataclass(frozen=True)
class Config:
    run: RunConfig = RunConfig()
    model: ModelConfig = ModelConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    distill: DistillConfig = DistillConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    mesh: MeshConfig = MeshConfig()
    distributed: DistributedConfig = DistributedConfig()
    implied: frozenset[tuple[str, object]] | None = field(default=None, compare=False, repr=False)
    """Not a setting: the model's and tokenizer's (key, value) pairs that only a default or a preset chose, so that
    `model.init_from` may replace them. A branch has those of all that it inherits. None stands for the defaults."""
    lora: LoraConfig = LoraConfig()
    streaming: StreamingConfig = StreamingConfig()
    revised: tuple[tuple[str, object, str], ...] = field(default=(), compare=False, repr=False)
    """Not a setting: (key, value, its value in release 0.1.0) for what a preset chose, and has changed since."""
    dpo: DpoConfig = DpoConfig()
    grpo: GrpoConfig = GrpoConfig()

    @property
    def rows_per_step(self) -> int:
        """How many of the data's rows a step takes. GRPO makes several sequences of each."""
        return self.train.batch_size // (self.grpo.samples if self.train.objective == "grpo" else 1)


def check_config(config: Config) -> None:
    """Refuse settings that are each valid but contradict one another."""
    if config.model.init_from == "":
        raise InputError("model.init_from is empty. Name a model, or remove it.")
    if config.run.branch_from == "":
        raise InputError("run.branch_from is empty. Name a checkpoint as RUN@STEP, or remove it.")
    if config.run.branch_from and config.implied:  # These are checked once the parent has filled in the rest.
        train = TrainConfig(config.train.steps, config.train.epochs)
        config = Config(config.run, data=config.data, train=train, distributed=config.distributed)
    else:
        _check_learning(config)
    check_data(config.tokenizer, config.data)
    _check_distributed(config.distributed)
    train = config.train
    if any(step < 1 for step in config.checkpoint.keep_steps):
        raise InputError(f"checkpoint.keep_steps counts from 1, so it can't be {[*config.checkpoint.keep_steps]}.")
    if not config.run.dir:
        raise InputError("run.dir is empty. Name a folder for the run.")
    steps = config.run.profile_steps
    if steps and not (len(steps) == 2 and 1 <= steps[0] <= steps[1]):
        raise InputError(f"run.profile_steps takes a first and a last step, such as [10,12], not {list(steps)}.")
    if train.steps is None and train.epochs is None:
        raise InputError("The run has no length. Set train.steps or train.epochs.")
    if train.batch_size % train.accumulate:
        raise InputError(
            f"train.accumulate ({train.accumulate}) must divide train.batch_size ({train.batch_size}), "
            "which counts the sequences of a whole update."
        )
    for axis, size in vars(config.mesh).items():
        if size == 0:
            raise InputError(f"mesh.{axis} must be at least 1, or -1 for all the remaining devices, not 0.")
    if config.mesh.fsdp == config.mesh.tensor == -1:
        raise InputError("mesh.fsdp and mesh.tensor can't both be -1. Give one of them a size.")


def _check_learning(config: Config) -> None:
    if config.model.init_from is None or not config.implied:  # Otherwise the shape isn't known yet.
        check_model(config.model)
    _check_recipe(config)
    _check_adapters(config)
    _check_objective(config)


def check_model(model: ModelConfig) -> None:
    if isinstance(model.head_dim, _WidthOverHeads) and (model.width % model.heads or model.head_dim % 2):
        fitting = [str(heads) for heads in range(1, min(model.width, 128) + 1) if model.width % (2 * heads) == 0]
        raise InputError(
            f"model.heads ({model.heads}) must divide model.width ({model.width}) into heads of even size. "
            + (f"Use one of {', '.join(fitting)}." if fitting else "Use an even width.")
        )
    if model.head_dim % 2:
        raise InputError(f"model.head_dim must be even, as RoPE turns pairs of values, not {model.head_dim}.")
    if model.rope_scaling:
        check_rope_scaling(model.rope_scaling)
    if model.heads % model.kv_head_count:
        raise InputError(f"model.kv_heads ({model.kv_heads}) must divide model.heads ({model.heads}).")
    if model.matmul not in ("auto", "native", "fused") and (model.matmul == "float") != (model.weights == "float"):
        raise InputError(f"model.matmul={model.matmul} doesn't suit model.weights={model.weights}. Leave it at auto.")
    if model.backward == "int8" and (model.weights == "float" or model.matmul == "fake"):
        raise InputError("model.backward=int8 needs ternary weights on an integer matmul path. Leave it at auto.")
    if model.weights == "ternary":
        _check_quantization(model)


def _check_quantization(model: ModelConfig) -> None:
    inputs = {"output": model.attention_width, "down": model.ffn}
    common = math.gcd(model.width, *(size for name, size in inputs.items() if name not in model.float_projections))
    if model.scale_group and common % model.scale_group:
        fitting = [str(size) for size in range(2, common + 1) if common % size == 0][-6:]
        heads = "" if model.attention_width == model.width else f", heads x head_dim ({model.attention_width})"
        raise InputError(
            f"model.scale_group ({model.scale_group}) must divide model.width ({model.width}){heads} and model.ffn "
            f"({model.ffn}). " + (f"Use one of {', '.join(fitting)}." if fitting else "Use model.per_channel=true.")
        )
    if not all(-model.layers <= layer < model.layers for layer in model.float_layers):
        raise InputError(
            f"model.float_layers counts from 0 to {model.layers - 1}, or back from -1, so it can't be "
            f"{[*model.float_layers]}."
        )
    if all(map(model.is_float, range(model.layers))):
        raise InputError("model.float_layers leaves nothing to quantize. Set model.weights=float instead.")
    names = [option.partition("=")[0].strip() for option in model.quantizer_options if "=" in option]
    if len(set(names)) < len(model.quantizer_options):
        raise InputError(
            f"model.quantizer_options takes NAME=VALUE once for each name, as [limit=1.2] does, not "
            f"{[*model.quantizer_options]}."
        )


def _check_recipe(config: Config) -> None:
    """Refuse an option that the other settings would leave without effect."""
    model, optimizer, streaming = config.model, config.optimizer, config.streaming
    is_float = model.weights == "float"
    requirements = {
        **{
            f"model.{name}": (is_float and getattr(model, name) != getattr(ModelConfig, name), "model.weights=ternary")
            for name in QUANTIZATION_SETTINGS
        },
        "model.backward=int8": (model.backward == "int8" and not model.activation_bits, "model.activation_bits"),
        "optimizer.decay_fraction": (
            optimizer.decay_fraction and optimizer.schedule != "wsd",
            "optimizer.schedule=wsd",
        ),
        "optimizer.adamw_lr": (optimizer.adamw_lr and optimizer.name == "adamw", "optimizer.name=muon"),
        "The distill section": (config.distill != DistillConfig() and not config.distill.teacher, "distill.teacher"),
        "The lora section": (config.lora != LoraConfig() and not config.lora.rank, "lora.rank"),
        "The streaming section": (streaming != StreamingConfig() and not config.lora.rank, "lora.rank"),
        "streaming.buffers": (streaming.buffers and streaming.tier == "resident", "streaming.tier=host or disk"),
        "eval.task_limit": (config.eval.task_limit and not config.eval.tasks, "eval.tasks"),
        "eval.task_chat": (config.eval.task_chat and not config.eval.tasks, "eval.tasks"),
        "The dpo section": (config.dpo != DpoConfig() and config.train.objective != "dpo", "train.objective=dpo"),
        "The grpo section": (config.grpo != GrpoConfig() and config.train.objective != "grpo", "train.objective=grpo"),
        "run.export=peft": ("peft" in config.run.export and not config.lora.rank, "lora.rank"),
    }
    for name in ("folders", "io", "verify", "simulated_mb_per_second"):
        is_set = getattr(streaming, name) != getattr(StreamingConfig, name)
        requirements[f"streaming.{name}"] = is_set and streaming.tier != "disk", "streaming.tier=disk"
    for key, (is_unmet, needed) in requirements.items():
        if is_unmet:
            raise InputError(f"{key} has no effect without {needed}. Set that, or restore the default.")
    is_convertible = model.init_from and (model.scale_group or model.per_channel) and not config.lora.rank
    if config.train.convert and not (is_convertible and not model.float_layers and not model.float_projections):
        raise InputError(
            "train.convert needs a float model in model.init_from, model.scale_group or model.per_channel, and neither "
            "LoRA nor parts that stay float. Set those, or train.convert=false."
        )


def _check_adapters(config: Config) -> None:
    if not config.lora.rank:
        return
    if not config.model.init_from:
        raise InputError("lora.rank needs a base to adapt. Name a MODEL in model.init_from.")
    targets, folders = config.lora.targets, config.streaming.folders
    if not targets or len(set(targets)) < len(targets):
        raise InputError(f"lora.targets must name some projections once each, as [query,value] does, not {[*targets]}.")
    if any(not folder or "://" in folder for folder in folders):
        raise InputError(f"streaming.folders must be local or mounted folders, not {[*folders]}.")
    unsuited = {
        "distill.teacher": config.distill.teacher,
        "train.float_steps": config.train.float_steps,
        "train.ramp_steps": config.train.ramp_steps,
        "model.float_layers": config.model.float_layers,
        "model.remat=matmuls": config.model.remat == "matmuls",
        "mesh.fsdp": config.mesh.fsdp != 1,
        "mesh.tensor": config.mesh.tensor != 1,
    }
    for key, is_set in unsuited.items():
        if is_set:
            raise InputError(f"{key} doesn't work with lora.rank, whose base runs frozen, a layer at a time. Unset it.")
    if config.eval.tasks and config.streaming.tier != "resident":
        raise InputError("eval.tasks needs the whole base in memory. Unset it, or set streaming.tier=resident.")
    if set(config.run.export) - {"peft"}:
        raise InputError(
            "A LoRA run exports only its adapters. Set run.export=peft, and merge with `bitnet-jax export`."
        )


def _check_objective(config: Config) -> None:
    train, data, grpo = config.train, config.data, config.grpo
    if train.objective == "next_token":
        return
    if not config.model.init_from:
        raise InputError(f"train.objective={train.objective} tunes a trained model. Name a MODEL in model.init_from.")
    sources: list[Any] = [data, *(each for each in (*data.train, *data.validation) if not isinstance(each, str))]
    unsuited = {
        "distill.teacher": config.distill.teacher,
        "train.float_steps": train.float_steps,
        "train.ramp_steps": train.ramp_steps,
        "train.convert": train.convert,
        "model.dropout": config.model.dropout,
        "data.packing=legacy": data.packing == "legacy",
        "data.text_key beside data.prompt_key": any(
            (each.prompt_key or data.prompt_key) and (each.text_key or data.text_key) != DataConfig.text_key
            for each in sources
        ),
        "streaming.tier": train.objective == "grpo" and config.streaming.tier != "resident",
    }
    for key in filter(unsuited.get, unsuited):
        raise InputError(f"{key} doesn't work with train.objective={train.objective}. Restore its default.")
    if train.objective == "grpo" and not grpo.reward:
        raise InputError("GRPO needs grpo.reward: exact_answer, or a function with @bitnet_jax.register_reward.")
    if train.objective == "grpo" and train.batch_size % grpo.samples:
        raise InputError(
            f"grpo.samples ({grpo.samples}) must divide train.batch_size ({train.batch_size}), which counts answers."
        )


def _check_distributed(hosts: DistributedConfig) -> None:
    explicit = (hosts.coordinator, hosts.processes, hosts.process_id)
    if explicit == (None, None, None):
        return
    if hosts.mode == "off":
        raise InputError("distributed.mode=off contradicts the other distributed keys. Remove one or the others.")
    if hosts.coordinator is None or hosts.processes is None or hosts.process_id is None:
        raise InputError("Set distributed.coordinator, distributed.processes and distributed.process_id together.")
    if not hosts.coordinator.rpartition(":")[2].isdigit():
        raise InputError(f"distributed.coordinator must be HOST:PORT, not {hosts.coordinator!r}.")
    if hosts.process_id >= hosts.processes:
        raise InputError(f"distributed.process_id counts from 0, so it must be below {hosts.processes}.")
