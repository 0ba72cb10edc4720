"""Typed, frozen configuration. Importing it loads no JAX."""

from bitnet_jax.config.data import DataConfig, SourceConfig, TokenizerConfig
from bitnet_jax.config.loading import checked, dump_config, flatten, load_config, override, parse_config, presets
from bitnet_jax.config.rope import RopeScaling
from bitnet_jax.config.schema import (
    CheckpointConfig,
    Config,
    DistillConfig,
    DistributedConfig,
    DpoConfig,
    EvalConfig,
    GrpoConfig,
    LoraConfig,
    MeshConfig,
    ModelConfig,
    OptimizerConfig,
    RunConfig,
    StreamingConfig,
    TrainConfig,
)
