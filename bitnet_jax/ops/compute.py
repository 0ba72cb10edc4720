"""How a model is computed, as opposed to what it is."""

import dataclasses
from functools import partial
from typing import ClassVar

from bitnet_jax.ops import flash, reference
from bitnet_jax.ops.cpu.back_end import Native
from bitnet_jax.ops.gpu import back_end as gpu
from bitnet_jax.ops.interface import Ops


@dataclasses.dataclass(frozen=True)
class Compute:
    """What the settings that say `auto` resolve to. `kernels` is the kernels' variant, if any is in use."""

    precision: str = "float32"
    matmul: str = "int8"
    backward: str = "float"
    attention: str = "dense"
    kernels: str | None = None
    unroll: bool = False
    """Whether the layers run as a Python loop, not a scan."""
    unrounded_bits: ClassVar[int] = 32
    """What the native kernel for packed weights keeps of activations that the model doesn't round."""

    @property
    def native(self) -> str | None:
        """The kernels' variant, if the projections, the head and the update run on it."""
        return self.kernels if self.matmul == "native" else None

    @property
    def ternary_path(self) -> str:
        """The path of `quant.ternary_matmul` that defines this back end's results."""
        if self.backward == "int8":
            return "all_int8_short_sums" if self.native == "avx2" else "all_int8"
        return "fake" if self.matmul in ("fake", "float") else "int8"

    def remat(self, asked: str) -> str:
        """What becomes of `model.remat`."""
        return "none" if self.native and asked == "matmuls" else asked

    @property
    def ops(self) -> Ops:
        ops = (
            Native(self.native, self.unrounded_bits, self.backward == "int8").ops() if self.native else reference.ops()
        )
        if self.matmul == "fused":
            ops = gpu.ops(with_triton=self.kernels == "triton")
        if self.attention == "native":
            assert self.kernels
            native = Native(self.kernels)
            return dataclasses.replace(ops, attention=native.attention, cached_attention=native.cached_attention)
        if self.attention == "dense":
            return ops
        return dataclasses.replace(ops, attention=partial(flash.attention, self.attention))


class QuickCompute(Compute):
    """For a loaded model that isn't asked for float32's precision."""

    unrounded_bits = 16
