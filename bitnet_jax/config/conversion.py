"""The settings of `bitnet-jax convert`."""

from dataclasses import dataclass

from bitnet_jax.config.fields import setting

USUAL_CONTEXT = 512
USUAL_GROUP = 64


@dataclass(frozen=True)
class ConversionSettings:
    tokens: int = setting(65_536, at_least=1)
    """How much of the text is fitted to."""
    steps: int = setting(160, at_least=0)
    """Gradient steps for each block."""
    scale_group: int | None = setting(None, at_least=0)
    """How many inputs share a scale; 0 for all of an output's. By default 64, or less if the model's sizes need it."""
    context: int | None = setting(None, at_least=2)
    """Tokens in a row. By default 512, or the model's context if that is shorter."""
    seed: int = setting(0, at_least=0)
