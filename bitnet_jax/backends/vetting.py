"""Whether a build of the kernels may be used: JAX must accept it, and it must compute what the portable build does.

`checking.agrees` compares each kernel with the Python in float32. This covers the 16-bit, int8 and 2-bit code, which
differs most from one instruction set to the next.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.backends import native
from bitnet_jax.backends.checking import attention_probe, difference, draw
from bitnet_jax.backends.kernels import library
from bitnet_jax.backends.packed import Dense, pack, pack_base_3
from bitnet_jax.core.model import KVCache, Positions
from bitnet_jax.core.quant import Quantized
from bitnet_jax.errors import InputError, warn_once
from bitnet_jax.system.recall import recalled

log = logging.getLogger(__name__)

TOLERANCE = 0.05
"""A wrong instruction is off by far more, and bfloat16's rounding by far less."""


def vetted_variant(is_for_training: bool, saved: str | None = None) -> str | None:
    """The fastest that passes, unless BITNET_JAX_KERNELS names one, or a resumed run has `saved` one."""
    chosen, variants = library.chosen_variant(), library.available_variants()
    chosen = saved if chosen and saved in variants and not library.is_forced() else chosen
    for variant in variants[variants.index(chosen) :] if chosen else ():
        problem = library.refusal(variant) or _disagreement(variant, _inference_results)
        if is_for_training:
            problem = problem or _disagreement(variant, _training_results)
        if problem is None:
            return variant
        if library.is_forced():
            raise InputError(f"BITNET_JAX_KERNELS={variant} can't run here. {problem} Or unset it.")
        warn_once(log, f"Not using the native kernels {variant}. {problem}")
    return None


@cache
def _disagreement(variant: str, results: Callable[[str, jax.Array], list[jax.Array]]) -> str | None:
    if variant == "portable" or "portable" not in library.available_variants():
        return None
    measure = partial(difference, partial(results, variant), partial(results, "portable"), draw(2, 40, 96))
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        gap = float(recalled(f"{results.__name__} {variant}", lambda: repr(measure()).encode()))
    return None if gap <= TOLERANCE else f"Their results differ from the portable build's by {gap:.0%}. Report that."


def _inference_results(variant: str, floats_BTD: jax.Array) -> list[jax.Array]:
    """Few tokens take other code than many do, and wide matrices other code than narrow ones."""
    codes_IO: Any = np.clip(np.rint(draw(96, 256, seed=1)), -1, 1).astype(np.int8)
    scales_GO, results = draw(3, 256, seed=2), []
    for x_TD in (floats_BTD[0, :7], floats_BTD.reshape(-1, 96)):
        for packing, scale, bits in (
            (pack, scales_GO[:1], 8),
            (pack, scales_GO, None),
            (pack_base_3, scales_GO[:1], 8),
        ):
            fusion = native.Fusion(variant, 1e-5, activation_bits=bits, unrounded_bits=16)
            results += native.project_packed(fusion, [x_TD], native.no_gain(), [packing(Quantized(codes_IO, scale))])
        head = Dense(codes_IO[:64].T, scales_GO[0])  # Whole vectors, as the int8 code needs.
        results += [native.dense_matmul(variant, x_TD[:, :64], head, bits=bits) for bits in (16, 32)]
    q_B1HE = floats_BTD[:, :1].reshape(2, 1, 3, 32)
    held_BKSE, ones_BKS = floats_BTD.reshape(2, 3, 40, 32).astype(jnp.bfloat16), jnp.ones((2, 3, 40))
    angles = draw(2, 1, 16)
    positions = Positions(jnp.full((2, 1), 39), np.cos(angles), np.sin(angles), count_B=jnp.ones(2, int))
    cache = KVCache(held_BKSE, ones_BKS, -held_BKSE, ones_BKS)
    return [*results, native.attention(variant, q_B1HE, q_B1HE, q_B1HE, positions, cache)[0]]


def _training_results(variant: str, floats_BTD: jax.Array) -> list[jax.Array]:
    x_BTD, w_IO, results = floats_BTD.astype(jnp.bfloat16), draw(96, 72, seed=1), []

    def both_ways(function: Any, *arguments: Any) -> None:
        values, pull_back = jax.vjp(function, *arguments)
        results.extend(jax.tree.leaves((values, pull_back(values))))

    ternary = [(np.sign(w_IO).astype(np.int8), np.ones(1, np.float32))]
    for codes, int8_backward in (([], False), (ternary, False), (ternary, True)):
        fusion = native.Fusion(variant, 1e-5, "silu", "bfloat16", int8_backward)
        both_ways(partial(native.project, fusion, codes=codes), [x_BTD, x_BTD], np.ones(96, np.float32), [w_IO])
    q_BTHE = x_BTD.reshape(2, 40, 3, 32) / 2
    positions = attention_probe(3, 3, 32, length=40)[3]
    both_ways(lambda q, k, v: native.attention(variant, q, k, v, positions)[0], q_BTHE, q_BTHE[::-1], q_BTHE[:, ::-1])
    scored: Any = np.zeros((2, 40), np.int32), np.ones((2, 40), np.float32)
    both_ways(lambda *each: native.cross_entropy(variant, *each, *scored, sixteen_bits=True)[0], x_BTD, w_IO.T / 8)
    iteration = native.NewtonSchulz(5, (3.4445, -4.775, 2.0315), "bfloat16", sixteen_bits=True)
    results.append(native.orthogonalize(variant, iteration, floats_BTD))
    return [jnp.ravel(each) for each in results]
