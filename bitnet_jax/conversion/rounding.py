"""Codes and scales that come closest to a matrix, where it matters for its inputs.

The error of Q is (Q - W)ᵀ H (Q - W), for the inputs' Gram matrix H. Axes: I inputs, O outputs, G groups of inputs.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.core.quant import MIN_SCALE

_ROWS_AT_ONCE = 32
_WIDENINGS = (1.0, 1.15, 1.3)
"""GPTQ's error feedback makes the later weights larger, so a scale above the plain best one often wins."""
_REFINEMENTS = 3
WIDE_TOP = 7


class Rounded(NamedTuple):
    steps_IO: jax.Array
    """Floats that round to the codes. One near ±0.5 could almost as well have gone the other way."""
    scale_GO: jax.Array
    top: Any = float(WIDE_TOP)
    """The largest code, of all outputs or of each. The default leaves finished codes as they are."""

    @property
    def codes_IO(self) -> jax.Array:
        return _codes(self.steps_IO, self.top)


def _codes(steps: jax.Array, top: Any) -> jax.Array:
    return jnp.clip(jnp.round(steps), -top, top)


def spread(scale_GO: jax.Array, inputs: int) -> jax.Array:
    return jnp.repeat(scale_GO, inputs // scale_GO.shape[-2], axis=-2)


@partial(jax.jit, static_argnums=2)
def round_matrix(w_IO: jax.Array, gram_II: jax.Array, group: int, top_O: Any = 1.0) -> Rounded:
    """GPTQ's rounding, then turns of fitting the scales to the codes and each code to all the others."""
    inputs, energy_I, sweep = len(w_IO), jnp.diag(gram_II), partial(_sweep, top_O)
    order = jnp.argsort(-energy_I)  # The strongest inputs go first, while many others can still make up for them.
    ordered_II = gram_II[order][:, order]
    upper_II = jnp.linalg.cholesky(ordered_II[::-1, ::-1])[::-1, ::-1]
    from_earlier_II = jnp.tril((upper_II / jnp.diag(upper_II)).T, -1)
    from_all_II = gram_II / energy_I[:, None] * (1 - jnp.eye(inputs))

    def error_of(rounded: Rounded) -> jax.Array:
        return w_IO - rounded.codes_IO * spread(rounded.scale_GO, inputs)

    def attempt(scale_GO: jax.Array) -> tuple[Any, jax.Array]:
        steps_IO = sweep(w_IO[order], spread(scale_GO, inputs)[order], from_earlier_II, jnp.zeros_like(w_IO))
        rounded = Rounded(steps_IO[jnp.argsort(order)], scale_GO, top_O)
        return rounded[:2], (error_of(rounded) * (gram_II @ error_of(rounded))).sum(0)

    def refine(_: int, rounded: Rounded) -> Rounded:
        rounded = rounded._replace(scale_GO=_best_scales(rounded.codes_IO, w_IO, gram_II, rounded.scale_GO))
        steps_IO = sweep(w_IO, spread(rounded.scale_GO, inputs), from_all_II, error_of(rounded))
        return rounded._replace(steps_IO=steps_IO)

    first_GO = _first_scales(w_IO, energy_I, group, top_O)
    attempts, errors = jax.lax.map(attempt, jnp.array(_WIDENINGS)[:, None, None] * first_GO)
    steps_IO, scale_GO = (jnp.take_along_axis(each, errors.argmin(0)[None, None], 0)[0] for each in attempts)
    return jax.lax.fori_loop(0, _REFINEMENTS, refine, Rounded(steps_IO, scale_GO, top_O))


def _first_scales(w_IO: jax.Array, energy_I: jax.Array, group: int, top_O: Any) -> jax.Array:
    """For plain rounding, with each weight counting by its input's energy."""
    size, energy = abs(w_IO).reshape(-1, group, w_IO.shape[1]), energy_I.reshape(-1, group, 1)

    def improve(_: int, scale: jax.Array) -> jax.Array:
        codes = jnp.minimum(jnp.floor(size / scale + 0.5), top_O)
        kept = energy * codes
        return jnp.maximum((kept * size).sum(1, keepdims=True) / ((kept * codes).sum(1, keepdims=True) + 1e-30), 1e-30)

    for_normal_weights = 1.5 * size.mean(1, keepdims=True) / top_O**0.6
    return jnp.maximum(jax.lax.fori_loop(0, 6, improve, for_normal_weights + 1e-30)[:, 0], MIN_SCALE)


def _sweep(top_O: Any, w_IO: jax.Array, scale_IO: jax.Array, shares_II: jax.Array, error_IO: jax.Array) -> jax.Array:
    """GPTQ's loop: each input's weights take on their `shares` of the earlier errors, and are then rounded."""
    size = math.gcd(len(w_IO), _ROWS_AT_ONCE)

    def round_rows(error_IO: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        w, scale, shares, old = (
            jax.lax.dynamic_slice_in_dim(x, first, size) for x in (w_IO, scale_IO, shares_II, error_IO)
        )

        def round_row(change: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            index, wanted_O, near = row
            steps_O = (wanted_O + (near[:, None] * change).sum(0)) / scale[index]
            return change.at[index].set(w[index] - _codes(steps_O, top_O) * scale[index] - old[index]), steps_O

        rows = jnp.arange(size), w + shares @ error_IO, jax.lax.dynamic_slice_in_dim(shares, first, size, axis=1)
        change, steps = jax.lax.scan(round_row, jnp.zeros_like(w), rows)
        return jax.lax.dynamic_update_slice_in_dim(error_IO, old + change, first, 0), steps

    return jax.lax.scan(round_rows, error_IO, jnp.arange(0, len(w_IO), size))[1].reshape(w_IO.shape)


def _best_scales(codes_IO: jax.Array, w_IO: jax.Array, gram_II: jax.Array, scale_GO: jax.Array) -> jax.Array:
    """Each group's least-squares scale in turn, given the others'. A group of zeros keeps its own."""
    groups = len(scale_GO)

    def fit(error_IO: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        codes, rows_of_gram = (x.reshape(groups, -1, x.shape[1])[index] for x in (codes_IO, gram_II))
        own = rows_of_gram.reshape(len(codes), groups, -1)[:, index]
        change_O = (codes * (rows_of_gram @ error_IO)).sum(0) / jnp.maximum((codes * (own @ codes)).sum(0), 1e-30)
        scale_O = jnp.maximum(scale_GO[index] + change_O, jnp.maximum(scale_GO[index] / 2, MIN_SCALE))
        by_group = error_IO.reshape(groups, len(codes), -1).at[index].add(codes * (scale_GO[index] - scale_O))
        return by_group.reshape(error_IO.shape), scale_O

    return jax.lax.scan(fit, w_IO - codes_IO * spread(scale_GO, len(w_IO)), jnp.arange(groups))[1]
