"""What goes beyond the plain block, a file each. docs/architectures.md describes them."""

import flax.linen as nn

from bitnet_jax.core.model import INIT_STD, Sublayer


def float_linear(owner: Sublayer, name: str, features: int) -> nn.Dense:
    """For a matrix that is too small to be worth quantizing. Like a projection, it belongs to the block."""
    return nn.Dense(features, False, kernel_init=nn.initializers.normal(INIT_STD), name=name, parent=owner.parent)
