"""Every setting, with its type, default and range. docs/config.md says what each one does."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, get_args

from bitnet_jax.config.data import DataConfig, TokenizerConfig
from bitnet_jax.config.fields import build, setting
from bitnet_jax.config.preferences import DpoConfig, GrpoConfig, ObjectiveName
from bitnet_jax.config.rope import RopeScaling

ExportFormat = Literal["hf", "hf-latent", "gguf", "peft", "gguf-adapter", "ollama"]
EXPORT_FORMATS = get_args(ExportFormat)
ADAPTER_FORMATS = ("peft", "gguf-adapter")
FILE_FORMATS = {"gguf": "model.gguf", "gguf-adapter": "adapter.gguf"}
"""With their names in a run's folder. The others are folders."""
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
            "head_dim": None if self.heads_fill_width else self.head_dim,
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
    def heads_fill_width(self) -> bool:
        return self.attention_width == self.width

    @property
    def is_head_dim_set(self) -> bool:
        return not isinstance(self.head_dim, _WidthOverHeads)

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
    """Not a setting: the (key, value) pairs that only a default or a preset chose, and that `model.init_from` or the
    records may replace. A branch has those of all that it inherits. None stands for the defaults."""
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
