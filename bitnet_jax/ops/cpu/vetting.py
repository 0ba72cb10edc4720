"""Whether a build of the kernels may be used: JAX must accept it, and it must compute what the portable build does.

`checking.agrees` compares each kernel with the Python in float32. This covers the 16-bit and int8 code, which differs
most from one instruction set to the next.
"""

import logging
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.errors import InputError, warn_once
from bitnet_jax.kernels import library
from bitnet_jax.ops.checking import attention_probe, difference, draw
from bitnet_jax.ops.cpu import attention, linear, passes

log = logging.getLogger(__name__)

TOLERANCE = 0.05
"""A wrong instruction is off by far more, and bfloat16's rounding by far less."""


def vetted_variant(is_for_training: bool) -> str | None:
    """The fastest that passes, unless BITNET_JAX_KERNELS names one."""
    chosen, variants = library.chosen_variant(), library.available_variants()
    for variant in variants[variants.index(chosen) :] if chosen else ():
        problem = library.refusal(variant) or (_disagreement(variant) if is_for_training else None)
        if problem is None:
            return variant
        if library.is_forced():
            raise InputError(f"BITNET_JAX_KERNELS={variant} can't run here. {problem} Or unset it.")
        warn_once(log, f"Not using the native kernels {variant}. {problem}")
    return None


@cache
def _disagreement(variant: str) -> str | None:
    if variant == "portable" or "portable" not in library.available_variants():
        return None
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        gap = difference(partial(_sample_results, variant), partial(_sample_results, "portable"), draw(2, 40, 96))
    return None if gap <= TOLERANCE else f"Their results differ from the portable build's by {gap:.0%}. Report that."


def _sample_results(variant: str, floats_BTD: jax.Array) -> list[jax.Array]:
    x_BTD, w_IO, results = floats_BTD.astype(jnp.bfloat16), draw(96, 72, seed=1), []

    def both_ways(function: Any, *arguments: Any) -> None:
        values, pull_back = jax.vjp(function, *arguments)
        results.extend(jax.tree.leaves((values, pull_back(values))))

    ternary = [(np.sign(w_IO).astype(np.int8), np.ones(1, np.float32))]
    for codes, int8_backward in (([], False), (ternary, False), (ternary, True)):
        fusion = linear.Fusion(variant, 1e-5, "silu", "bfloat16", int8_backward)
        both_ways(partial(linear.project, fusion, codes=codes), [x_BTD, x_BTD], np.ones(96, np.float32), [w_IO])
    q_BTHE = x_BTD.reshape(2, 40, 3, 32) / 2
    positions = attention_probe(q_BTHE, q_BTHE, length=40)[3]
    both_ways(partial(attention.attention, variant, positions=positions), q_BTHE, q_BTHE[::-1], q_BTHE[:, ::-1])
    scored: Any = np.zeros((2, 40), np.int32), np.ones((2, 40), np.float32)
    both_ways(lambda *each: passes.cross_entropy(variant, *each, *scored, sixteen_bits=True)[0], x_BTD, w_IO.T / 8)
    results.append(passes.orthogonalize(variant, floats_BTD, "bfloat16", sixteen_bits=True))
    return [jnp.ravel(each) for each in results]
