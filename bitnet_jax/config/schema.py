"""Every setting, with its type, default and range. docs/config.md says what each one does."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

from bitnet_jax.config.architecture import FULL_ATTENTION, LINEAR_ATTENTION, LINEAR_SETTINGS, LinearSizes
from bitnet_jax.config.data import DataConfig, TokenizerConfig
from bitnet_jax.config.fields import build, rules_of, setting
from bitnet_jax.config.rope import RopeScaling

ExportFormat = Literal["hf", "hf-latent", "gguf", "peft", "gguf-adapter", "ollama"]
EXPORT_FORMATS = get_args(ExportFormat)
ADAPTER_FORMATS = ("peft", "gguf-adapter")
FILE_FORMATS = {"gguf": "model.gguf", "gguf-adapter": "adapter.gguf"}
"""With their names in a run's folder. The others are folders."""
INT32, FLOAT32 = 2**31 - 1, 3.4e38
"""The ceilings of numbers that reach a device or size an array."""

_shape: Any = partial(setting, inherit="fixed", export="stored")
_quantization: Any = partial(setting, inherit="fixed_for_lora", export="stored", ternary=True)
_compute: Any = partial(setting, change="resume", inherit="no", export="ignored")


@dataclass(frozen=True)
class RunConfig:
    dir: str = setting("runs/default", change="launch")
    seed: int = setting(0, at_least=0, at_most=INT32, change="branch")
    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    lock: Literal["auto", "lease"] = "auto"
    take_over: bool = setting(False, change="launch")
    compile_cache: bool = True
    sample_prompt: str = setting("", escapes=True)
    sample_tokens: int = setting(120, at_least=0, at_most=INT32)
    profile_steps: tuple[int, ...] = ()
    export: tuple[ExportFormat, ...] = ()
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    branch_from: str | None = setting(None, change="start")


@dataclass(frozen=True)
class ModelConfig:
    width: int = _shape(256, at_least=2, at_most=INT32)
    layers: int = _shape(4, at_least=1, at_most=2**14)
    heads: int = _shape(4, at_least=1, at_most=INT32)
    kv_heads: int | None = _shape(None, at_least=1, at_most=INT32)
    ffn: int = _shape(768, at_least=1, at_most=INT32)
    context: int = setting(256, at_least=2, at_most=INT32, export="stored")
    activation: Literal["silu", "relu2"] = _shape("silu")
    weights: Literal["ternary", "float"] = _shape("ternary", inherit="fixed_for_lora")
    quantizer: str = _quantization("absmean", export="ignored")
    per_channel: bool = _quantization(False)
    activation_bits: int | None = _quantization(8, at_least=2, at_most=8)
    tie_head: bool = _shape(True, inherit="adds_weights")
    dropout: float = setting(0.0, at_least=0, below=1, inherit="no", export="ignored")
    sub_norms: bool = _shape(True, inherit="adds_weights")
    window: int | None = setting(None, at_least=1, at_most=INT32, export="ignored")  # It must cover the context.
    document_mask: bool = setting(False, export="stored")
    matmul: Literal["auto", "native", "fused", "int8", "fake", "float"] = _compute("auto")
    backward: Literal["auto", "float", "int8"] = _compute("auto")
    attention: Literal["auto", "native", "cudnn", "splash", "blockwise", "dense"] = _compute("auto")
    remat: Literal["none", "full", "matmuls"] = _compute("none", change="free")
    rope_base: float = _shape(10_000.0, above=1)
    norm_eps: float = _shape(1e-5, above=0)
    init_from: str | None = setting(None, inherit="no", export="ignored")
    scale_group: int | None = _quantization(None, at_least=2)
    quantizer_options: tuple[str, ...] = _quantization((), export="ignored")
    float_layers: tuple[int, ...] = _quantization(())
    float_projections: tuple[str, ...] = _quantization(())
    head_dim: int | None = _shape(None, at_least=2, at_most=2**16)
    qk_norm: bool = _shape(False, inherit="adds_weights")
    rope_scaling: RopeScaling | None = _shape(None, inherit="fixed_for_lora")
    layer_types: tuple[str, ...] = _shape(())
    attention_gate: bool = _shape(False)
    rope_fraction: float = _shape(1.0, above=0, at_most=1)
    linear_heads: int | None = _shape(None, at_least=1, at_most=2**12)
    linear_key_heads: int | None = _shape(None, at_least=1, at_most=2**12)
    linear_head_dim: int | None = _shape(None, at_least=1, at_most=2**12)
    linear_value_dim: int | None = _shape(None, at_least=1, at_most=2**12)
    linear_conv: int = _shape(4, at_least=2, at_most=64)
    experts: int | None = _shape(None, at_least=2, at_most=2**12)
    experts_per_token: int = _shape(2, at_least=1)
    shared_ffn: int | None = _shape(None, at_least=1, at_most=2**22)
    normalize_routing: bool = _shape(True)
    balance_loss: float = setting(0.01, at_least=0, at_most=FLOAT32, inherit="no", export="ignored")
    rotation: int | None = _shape(None, at_least=2, at_most=2**16)
    rotation_signs: tuple[str, ...] = _shape(())
    # In every section, add a field last, with a default that changes nothing.

    def __post_init__(self) -> None:
        if isinstance(self.rope_scaling, Mapping):
            object.__setattr__(self, "rope_scaling", build(RopeScaling, self.rope_scaling, "model.rope_scaling."))

    @property
    def resolved(self) -> dict[str, Any]:
        """The fields, with the sizes that an unset one stands for."""
        sizes = {"kv_heads": self.kv_head_count, "head_dim": self.head_size}
        linear = self.linear_settings if self.is_hybrid else {}
        return vars(self) | sizes | linear | {"layer_types": [*map(self.layer_type, range(self.layers))]}

    @property
    def changed_settings(self) -> dict[str, Any]:
        """The fields that aren't at their defaults, as values that JSON can hold."""
        values = vars(self) | {
            "head_dim": None if self.heads_fill_width else self.head_size,
            "rope_scaling": self.rope_scaling and self.rope_scaling.settings,
        }
        return {name: value for name, value in values.items() if value != getattr(ModelConfig, name)}

    def is_float(self, layer: int, projection: str | None = None) -> bool:
        """Whether a whole layer, or one of its projections, is left unquantized."""
        is_chosen = layer in self.float_layers or layer - self.layers in self.float_layers
        return self.weights == "float" or is_chosen or projection in self.float_projections

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    @property
    def attention_width(self) -> int:
        """Of all the query heads together."""
        return self.heads * self.head_size

    @property
    def heads_fill_width(self) -> bool:
        return self.attention_width == self.width

    @property
    def rope_size(self) -> int:
        """How many of a head's values RoPE turns."""
        return int(self.head_size * self.rope_fraction)

    def layer_type(self, layer: int) -> str:
        return self.layer_types[layer % len(self.layer_types)] if self.layer_types else FULL_ATTENTION

    @property
    def is_hybrid(self) -> bool:
        return LINEAR_ATTENTION in self.layer_types

    @property
    def linear_sizes(self) -> LinearSizes:
        heads, size = self.linear_heads or self.heads, self.linear_head_dim or self.head_size
        return LinearSizes(heads, self.linear_key_heads or heads, size, self.linear_value_dim or size, self.linear_conv)

    @property
    def linear_settings(self) -> dict[str, Any]:
        return dict(zip(LINEAR_SETTINGS, self.linear_sizes, strict=True))

    @property
    def input_widths(self) -> set[int]:
        """Of the projections."""
        attends = set(self.layer_types) != {LINEAR_ATTENTION}
        others = attends * self.attention_width, self.is_hybrid * self.linear_sizes.value_width, self.shared_ffn or 0
        return {self.width, self.ffn, *others} - {0}


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = setting(1000, at_least=1, at_most=INT32)
    epochs: float | None = setting(None, above=0, at_most=INT32)
    # The host gathers a whole batch before the device can say that it doesn't fit.
    batch_size: int = setting(16, at_least=1, at_most=2**24, change="never")
    accumulate: int = setting(1, at_least=1, change="free")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    log_every: int = setting(10, at_least=1, change="free")
    data_wait_warning_ms: float = setting(1000.0, above=0, change="free")
    max_bad_steps: int = setting(25, at_least=1)
    deterministic: bool = True
    float_steps: int = setting(0, at_least=0, change="branch")
    ramp_steps: int = setting(0, at_least=0, change="branch")
    statistics_every: int = setting(100, at_least=0, change="free")
    convert: bool = setting(False, change="never", ternary=True)
    objective: str = setting("next_token", change="never")
    tokens: int | None = setting(None, at_least=1, at_most=2**62)


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = setting("adamw", change="never")
    lr: float = setting(3e-3, above=0, at_most=FLOAT32)
    warmup_steps: int | None = setting(None, at_least=0, at_most=INT32)
    schedule: Literal["cosine", "linear", "constant", "wsd", "two_stage"] = "cosine"
    decay_fraction: float | None = setting(None, above=0, at_most=1)
    adamw_lr: float | None = setting(None, above=0, at_most=FLOAT32)
    final_lr_fraction: float = setting(0.02, at_least=0, at_most=1)
    weight_decay: float = setting(0.1, at_least=0, at_most=FLOAT32)
    clip: float | None = setting(1.0, at_least=0, at_most=FLOAT32)
    beta1: float = setting(0.9, at_least=0, below=1)
    beta2: float = setting(0.95, at_least=0, below=1)


@dataclass(frozen=True)
class DpoConfig:
    beta: float = setting(0.1, above=0)


@dataclass(frozen=True)
class GrpoConfig:
    reward: str | None = None
    samples: int = setting(8, at_least=2, change="never")
    max_new_tokens: int = setting(128, at_least=1, change="never")
    kl: float = setting(0.0, at_least=0)


@dataclass(frozen=True)
class DistillConfig:
    teacher: str | None = None
    weight: float = setting(0.5, above=0, at_most=1)
    temperature: float = setting(1.0, above=0)


@dataclass(frozen=True)
class LoraConfig:
    rank: int | None = setting(None, at_least=1, at_most=INT32)
    alpha: float | None = setting(None, above=0, at_most=FLOAT32)
    targets: tuple[str, ...] = ("query", "key", "value", "output", "gate", "up", "down")
    ternary: bool = False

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
    processes: int | None = setting(None, at_least=1, at_most=INT32)
    process_id: int | None = setting(None, at_least=0)


@dataclass(frozen=True)
class Config:
    run: RunConfig = setting(RunConfig(), change="free")
    model: ModelConfig = setting(ModelConfig(), change="never")
    tokenizer: TokenizerConfig = setting(TokenizerConfig(), change="never")
    data: DataConfig = setting(DataConfig(), change="free")  # It is compared by its tokens, so a corpus may move.
    train: TrainConfig = setting(TrainConfig(), change="resume")
    optimizer: OptimizerConfig = setting(OptimizerConfig(), change="branch")
    distill: DistillConfig = setting(DistillConfig(), change="branch")
    eval: EvalConfig = setting(EvalConfig(), change="resume")
    checkpoint: CheckpointConfig = setting(CheckpointConfig(), change="free")
    mesh: MeshConfig = setting(MeshConfig(), change="free")
    distributed: DistributedConfig = setting(DistributedConfig(), change="launch")
    lora: LoraConfig = setting(LoraConfig(), change="never")
    streaming: StreamingConfig = setting(StreamingConfig(), change="free")
    dpo: DpoConfig = setting(DpoConfig(), change="branch")
    grpo: GrpoConfig = setting(GrpoConfig(), change="branch")
    implied: frozenset[tuple[str, object]] | None = field(default=None, compare=False, repr=False)
    """Not a setting: the (key, value) pairs that only a default or a preset chose, and that `model.init_from` or the
    records may replace. A branch has those of all that it inherits. None stands for the defaults."""
    from_presets: tuple[tuple[str, object, str], ...] = field(default=(), compare=False, repr=False)
    """Not a setting: (key, value, preset) for each value that a preset chose."""
    derived: tuple[tuple[str, object], ...] = field(default=(), compare=False, repr=False)
    """Not a setting: (key, value) for each `auto` that a scaling rule resolved."""

    @property
    def steps_until_ternary(self) -> int:
        return self.train.float_steps + self.train.ramp_steps if self.model.weights == "ternary" else 0

    @property
    def known_steps(self) -> int | None:
        """None with train.epochs, which takes the text to tell."""
        tokens = self.train.tokens
        return -(-tokens // (self.train.batch_size * self.model.context)) if tokens else self.train.steps

    def with_settings(self, settings: Mapping[str, Any]) -> "Config":
        """By dotted key, and unchecked."""
        config = self
        for key, value in settings.items():
            section, name = key.split(".")
            config = replace(config, **{section: replace(getattr(config, section), **{name: value})})
        return config


SECTIONS: dict[str, Any] = {each.name: each.type for each in fields(Config) if is_dataclass(each.type)}
RULES = {
    f"{section}.{name}": replace(rules, change=rules.change or rules_of(Config)[section].change)
    for section, cls in SECTIONS.items()
    for name, rules in rules_of(cls).items()
}
MODEL_RULES = {name: RULES[f"model.{name}"] for name in rules_of(ModelConfig)}
QUANTIZATION_SETTINGS = tuple(name for name, rules in MODEL_RULES.items() if rules.ternary)
COMPUTE_SETTINGS = tuple(name for name, rules in MODEL_RULES.items() if rules.change in ("resume", "free"))
INHERITED_KEYS = tuple(key for key, rules in RULES.items() if rules.change in ("never", "branch"))
"""With the data and the length, these decide what a run learns. A branch takes them from its parent."""
TUNING_KEYS = tuple(
    f"optimizer.{name}"
    for name in ("lr", "adamw_lr", "schedule", "warmup_steps", "decay_fraction", "final_lr_fraction", "weight_decay")
)
"""A tune takes these from the user or from its objective, and never from a pretraining preset."""
FITTED_KEYS = ("model.context", "grpo.max_new_tokens")
"""Unless the user sets these, they are fitted to the records."""
LENGTH_KEYS = ("train.steps", "train.epochs", "train.tokens")
"""Setting one unsets the others."""
