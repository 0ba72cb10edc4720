"""The settings of `bitnet-jax convert`."""

from dataclasses import dataclass

from bitnet_jax.config.fields import setting
from bitnet_jax.config.schema import ModelConfig

USUAL_CONTEXT = 512
USUAL_GROUP = 64
USUAL_TOKENS, USUAL_STEPS = 65_536, 160


@dataclass(frozen=True)
class ConversionSettings:
    minutes: float | None = setting(None, at_least=0)
    """Sizes every stage. By default they have fixed sizes. 0 is the block-wise fit alone, on the user's text."""
    tokens: int | None = setting(None, at_least=1)
    """How much of the text the blocks are fitted to."""
    steps: int | None = setting(None, at_least=0)
    """Gradient steps for each block."""
    scale_group: int | None = setting(None, at_least=0)
    """How many inputs share a scale; 0 for all of an output's. By default 64, or less if the model's sizes need it."""
    context: int | None = setting(None, at_least=2)
    """Tokens in a row. By default 512, or the model's context if that is shorter."""
    seed: int = setting(0, at_least=0)
    rotate: bool = True
    widen: bool = True
    """Whether a few projections may have four bits."""
    hadamard: int | None = setting(None, at_least=2)
    """The block of a `model.rotation`, which takes the place of the rotation that folds into the weights."""

    def context_for(self, model: ModelConfig) -> int:
        return self.context or min(USUAL_CONTEXT, model.context)
