"""The optimizer on the native kernels, each only where it agrees with the Python."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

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
        """For a Muon whose other parts are edited."""
        exact = partial(native.orthogonalize, self.variant, self._exact._newton_schulz)
        probe = draw(2, 8, 24) * np.array([1e-6, 1], np.float32)[:, None, None]
        if agrees(self.variant, "Newton-Schulz", exact, Optimizer(self.config, self.total_steps).orthogonalize, probe):
            return native.orthogonalize(self.variant, self._newton_schulz, x_LIO)
        return super().orthogonalize(x_LIO)

    def gradient_norm(self, grads: Tree) -> jax.Array:
        kernel = partial(native.gradient_norm, self.variant)
        return choose(self.variant, "the gradients' norm", kernel, super().gradient_norm, _miniature(grads))(grads)

    def apply(self, config: OptimizerConfig, scalars: Any, grads: Tree, params: Tree, moments: Any) -> tuple[Tree, Any]:
        python = Optimizer(self.config, self.total_steps)

        def two_steps(apply: Any, params: Tree, *grads: Tree) -> Any:
            def step(state: Any, own: Tree) -> Any:  # Clipped so hard that epsilon counts.
                return apply(fixed, (jnp.bool(True), jnp.float32(1e-7), jnp.float32(0.3)), own, *state), None

            fixed = dataclasses.replace(config, weight_decay=0.5)
            state = params, python.make(fixed, jnp.float32(0.3)).init(params)
            state, _ = jax.lax.scan(step, state, jax.tree.map(lambda *each: jnp.stack(each), *grads))
            return jax.tree.map(jnp.ravel, state)

        if config.name in ("adamw", "muon", "normuon"):
            name, kernel = ("AdamW", type(self)._adamw) if config.name == "adamw" else ("Muon", type(self)._muon)
            both = partial(two_steps, partial(kernel, self._exact)), partial(two_steps, python.apply)
            if agrees(self.variant, name, *both, *map(partial(_miniature, params), range(3))):
                return kernel(self, config, scalars, grads, params, moments)
        return super().apply(config, scalars, grads, params, moments)

    @property
    def _exact(self) -> "NativeOptimizer":
        return dataclasses.replace(self, precision="float32", sixteen_bits=False)

    @property
    def _newton_schulz(self) -> native.NewtonSchulz:
        return native.NewtonSchulz(
            optimizers.NEWTON_SCHULZ_STEPS, optimizers.NEWTON_SCHULZ, self.precision, self.sixteen_bits
        )

    def _muon(self, config: OptimizerConfig, scalars: Any, grads: Tree, params: Tree, moments: Any) -> tuple[Tree, Any]:
        """Optax's state has a part for the matrices and one for the rest. Each has gaps for the other's parameters."""
        (trace, *chain), adam = (moments.inner_states[name].inner_state for name in ("muon", "adamw"))
        is_normuon = config.name == "normuon"
        numbers = *scalars, config.weight_decay, config.beta1 if is_normuon else optimizers.MUON_MOMENTUM, config.beta2
        running = chain[1] if is_normuon else jax.tree.map(lambda _: jnp.zeros(0), trace.trace)

        def of_stack(grad: jax.Array, *state: jax.Array) -> list[jax.Array]:
            return native.muon(self.variant, self._newton_schulz, state, grad, *numbers)

        updated = jax.tree.map(of_stack, *_with_gaps_of(trace.trace, grads, params), trace.trace, running)
        matrices, momenta, running = _unzipped(trace.trace, updated)
        chain[1] = running if is_normuon else chain[1]
        rate = scalars[2] * ((config.adamw_lr or config.lr) / config.lr)
        grads, params = _with_gaps_of(adam[0].mu, grads, params)
        others, adam = self._adamw(config, (*scalars[:2], rate), grads, params, adam)
        parts = {"muon": (trace._replace(trace=momenta), *chain), "adamw": adam}
        states = {name: moments.inner_states[name]._replace(inner_state=part) for name, part in parts.items()}
        params = jax.tree.map(lambda own, other: other if _is_gap(own) else own, matrices, others, is_leaf=_is_gap)
        return params, moments._replace(inner_states=states)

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
        params, first, second = _unzipped(params, updated)
        return params, (adam._replace(count=count, mu=first, nu=second), *others)


def _unzipped(like: Tree, triples: Tree) -> list[Tree]:
    """`like` may have no leaves: under LoRA, Muon leaves nothing to AdamW."""
    return [jax.tree.map(lambda _, triple, at=at: triple[at], like, triples) for at in range(3)]


def _is_gap(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _with_gaps_of(like: Tree, *trees: Tree) -> list[Tree]:
    return [
        jax.tree.map(lambda own, leaf: own if _is_gap(own) else leaf, like, each, is_leaf=_is_gap) for each in trees
    ]


def _miniature(params: Tree, seed: int = 0) -> Tree:
    """With the same names and number of layers, and as tall or wide, since an edit may treat those differently."""

    def small(shape: tuple[int, ...]) -> list[int]:
        least = min(shape[-2:], default=0)
        return [size if size <= 128 and not axis else 3 if size == least else 7 for axis, size in enumerate(shape)]

    return jax.tree.map(lambda leaf: draw(*small(leaf.shape), seed=seed), params)
