"""The optimizer on the native kernels, each only where it agrees with the Python."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends import native
from bitnet_jax.backends.checking import agrees, choose, draw
from bitnet_jax.config import OptimizerConfig
from bitnet_jax.core.model import Tree
from bitnet_jax.training import optimizers
from bitnet_jax.training.optimizers import Optimizer


@dataclasses.dataclass(frozen=True)
class NativeOptimizer(Optimizer):
    variant: str = "portable"
    sixteen_bits: bool = False
    """Whether Muon's products may use int16, on a CPU that has no bfloat16."""

    def orthogonalize(self, x_LIO: jax.Array) -> jax.Array:
        kernel = partial(native.orthogonalize, self.variant, optimizers.NEWTON_SCHULZ_STEPS, optimizers.NEWTON_SCHULZ)
        probe = draw(2, 8, 24) * np.array([1e-6, 1], np.float32)[:, None, None]
        if agrees(self.variant, "Muon", kernel, Optimizer(self.config, self.total_steps).orthogonalize, probe):
            return kernel(x_LIO, self.precision, self.sixteen_bits)
        return super().orthogonalize(x_LIO)

    def gradient_norm(self, grads: Tree) -> jax.Array:
        kernel = partial(native.gradient_norm, self.variant)
        return choose(self.variant, "the gradients' norm", kernel, super().gradient_norm, _miniature(grads))(grads)

    def apply(self, config: OptimizerConfig, scalars: Any, grads: Tree, params: Tree, moments: Any) -> tuple[Tree, Any]:
        def two_steps(apply: Any, params: Tree, *grads: Tree) -> Any:
            fixed = dataclasses.replace(config, weight_decay=0.5)
            state = params, self.make(fixed, jnp.float32(0.3)).init(params)
            for own in grads:  # Clipped so hard that epsilon counts.
                state = apply(fixed, (jnp.bool(True), jnp.float32(1e-7), jnp.float32(0.3)), own, *state)
            return jax.tree.map(jnp.ravel, state)

        both, probe = (
            (partial(two_steps, self._adamw), partial(two_steps, super().apply)),
            map(partial(_miniature, params), range(3)),
        )
        is_right = config.name == "adamw" and agrees(self.variant, "AdamW", *both, *probe)
        return (self._adamw if is_right else super().apply)(config, scalars, grads, params, moments)

    def _adamw(
        self, config: OptimizerConfig, scalars: Any, grads: Tree, params: Tree, moments: Any
    ) -> tuple[Tree, Any]:
        """It keeps Optax's state, so a checkpoint resumes on either."""
        (adam, *others), betas = moments, (config.beta1, config.beta2)
        count = adam.count + scalars[0]
        constants = *betas, *(1 - beta**count for beta in betas), optimizers.ADAM_EPS

        def of_leaf(grad: jax.Array, decays: bool, *state: jax.Array) -> list[jax.Array]:
            return native.adamw(self.variant, state, grad, *scalars, config.weight_decay * decays, *constants)

        updated = jax.tree.map(of_leaf, grads, optimizers.decayed(params), params, adam.mu, adam.nu)
        params, first, second = jax.tree.transpose(jax.tree.structure(params), None, updated)
        return params, (adam._replace(count=count, mu=first, nu=second), *others)


def _miniature(params: Tree, seed: int = 0) -> Tree:
    """With the same names and number of layers, as an edit may treat those differently."""
    return jax.tree.map(
        lambda leaf: draw(
            *(size if size <= 128 and not axis else 3 for axis, size in enumerate(leaf.shape)), seed=seed
        ),
        params,
    )
