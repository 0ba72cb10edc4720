"""What a quantizer of weights is, and how one is run. docs/recipes.md is its manual.

A quantizer is a function or a Flax module that takes `(w, axes)` or `(w, axes, progress)` and returns `Quantized`.
With int8 codes, gradients pass straight through. With float codes, they are those of `codes * scale`.
"""

import dataclasses
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.fields import Unquoted, convert, nearest
from bitnet_jax.errors import InputError
from bitnet_jax.quant import recipes
from bitnet_jax.quant.quantizers import Quantized, absmean, median
from bitnet_jax.system.plugins import Registry

Definition = TypeVar("Definition", bound=Callable[..., Any])
Progress = jax.Array | float

FINISHED = 1.0
"""The progress at which a quantizer gives its final form: the one that is validated, loaded and exported."""

QUANTIZERS: Registry[Any] = Registry(
    "model.quantizer", "register_quantizer", absmean=partial(absmean), median=partial(median)
)


def register_quantizer(function: Definition) -> Definition:
    """Offer a function or a Flax module as model.quantizer, under its own name. `MyModule` becomes my_module."""
    entry: Any = partial(function)
    entry.__name__ = function.__name__
    if _is_module(function):
        entry.__name__ = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", function.__name__).lower()
    QUANTIZERS.add(entry)
    return function


def _is_module(definition: Any) -> bool:
    return isinstance(definition, type) and issubclass(definition, nn.Module)


# Registered as a user's are, so that a plug-in with one of these names still gets its own code.
for _recipe in recipes.SHIPPED:
    register_quantizer(_recipe)


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """A quantizer with its settings. Weights are [..., inputs, outputs], where leading axes hold separate matrices.

    `learned` is its own parameters, with the same leading axes. None stands for those that it would start with.
    """

    name: str = "absmean"
    per_channel: bool = False
    scale_group: int | None = None
    options: tuple[str, ...] = ()

    @staticmethod
    def of(config: ModelConfig) -> "Quantizer":
        return Quantizer(config.quantizer, config.per_channel, config.scale_group, config.quantizer_options)

    def init(self, w: jax.Array, key: jax.Array) -> dict[str, Any]:
        """Its parameters for these weights."""
        if not isinstance(module := self._definition(), nn.Module):
            return {}

        def of_matrix(w_IO: jax.Array, key: jax.Array) -> dict[str, Any]:
            variables = dict(module.init(key, *self._arguments(w_IO, 0.0)))
            if others := sorted(set(variables) - {"params"}):
                raise InputError(f"The quantizer {self.name} keeps {others[0]}, which isn't saved. Use self.param.")
            return dict(variables.get("params", {}))

        return _each_matrix(of_matrix, w, jax.random.split(key, w.shape[:-2]))

    def __call__(self, w: jax.Array, learned: Any = None, progress: Progress = FINISHED) -> Quantized:
        """As the quantizer gives them, so the codes may be floats."""

        def of_matrix(w_IO: jax.Array, learned: Any) -> Quantized:
            definition, (grouped, axes, *rest) = self._definition(), self._arguments(w_IO, progress)
            run: Any = partial(definition.apply, {"params": learned}) if hasattr(definition, "apply") else definition
            codes, scale = run(grouped, axes, *rest)
            shape = jax.eval_shape(partial(jnp.sum, axis=axes, keepdims=True), grouped).shape
            if (codes.shape, jnp.shape(scale)) != (grouped.shape, shape) or codes.dtype not in (jnp.int8, jnp.float32):
                raise InputError(
                    f"The quantizer {self.name} must return int8 or float32 codes {grouped.shape} and a scale {shape}, "
                    f"not {codes.dtype} codes {codes.shape} and a scale {jnp.shape(scale)}."
                )
            return Quantized(codes.reshape(w_IO.shape), jnp.float32(scale).reshape(self.scale_shape(*w_IO.shape)))

        return _each_matrix(of_matrix, w, self.init(w, jax.random.key(0)) if learned is None else learned)

    def rounded(self, w: jax.Array, learned: Any = None, progress: Progress = FINISHED) -> Quantized:
        """With int8 codes, and no gradient."""
        codes, scale = self(*jax.lax.stop_gradient((w, learned)), progress)
        return Quantized(codes if codes.dtype == jnp.int8 else jnp.round(codes).astype(jnp.int8), scale)

    def surrogate(self, w: jax.Array, learned: Any, progress: Progress) -> jax.Array:
        """What a matmul's gradient is passed back through. Its value is never used."""
        if jax.eval_shape(self, w, learned).codes.dtype != jnp.int8:
            return self(w, learned, progress).dequantize()
        # With int8 codes the weights' gradient passes straight through, and the parameters get theirs by the scale.
        return w + self(jax.lax.stop_gradient(w), learned, progress).dequantize() if learned else w

    def after_update(self, w: jax.Array, learned: Any, progress: Progress, learning_rate: jax.Array) -> jax.Array:
        """The weights as a module's `after_update(w, axes, progress, learning_rate)` leaves them."""

        def of_matrix(w_IO: jax.Array, learned: Any) -> jax.Array:
            arguments = *self._arguments(w_IO, progress)[:2], progress, learning_rate
            return module.apply({"params": learned}, *arguments, method="after_update").reshape(w_IO.shape)

        module = self._definition()
        return _each_matrix(of_matrix, w, learned) if hasattr(module, "after_update") else w

    @property
    def sees_progress(self) -> bool:
        """Only such a quantizer may give codes that aren't whole numbers, and only before it is finished."""
        definition = QUANTIZERS.named(self.name).func
        return "progress" in inspect.signature(definition.__call__ if _is_module(definition) else definition).parameters

    @property
    def ends_as_absmean(self) -> bool:
        return QUANTIZERS.named(self.name).func in recipes.ENDING_AS_ABSMEAN

    def scale_shape(self, inputs: int, outputs: int) -> tuple[int, int]:
        if self.scale_group:
            return inputs // self.scale_group, outputs
        return 1, outputs if self.per_channel else 1

    def _arguments(self, w_IO: jax.Array, progress: Progress) -> tuple[Any, ...]:
        """A quantizer needn't know of groups: they are a leading axis to it."""
        if self.scale_group:
            if len(w_IO) % self.scale_group:
                raise InputError(f"model.scale_group ({self.scale_group}) must divide a matrix's {len(w_IO)} inputs.")
            w_IO = w_IO.reshape(-1, self.scale_group, w_IO.shape[1])
        axes = (-2,) if self.per_channel or self.scale_group else (-2, -1)
        return w_IO, axes, *([jnp.float32(progress)] if self.sees_progress else [])

    def _definition(self) -> Any:
        """The function with its options bound, or the module made with them."""
        definition = QUANTIZERS.named(self.name).func
        defaults = {
            name: parameter.default
            for name, parameter in inspect.signature(definition).parameters.items()
            if type(parameter.default) in (bool, int, float, str) and name != "progress"
        }
        options = {}
        for name, _, value in (map(str.strip, option.partition("=")) for option in self.options):
            if name not in defaults:
                advice = nearest(name, defaults) if defaults else "It has none, so set model.quantizer_options=[]."
                raise InputError(f"The quantizer {self.name} has no option {name}. {advice}")
            options[name] = convert(Unquoted(value), type(defaults[name]), f"{name} in model.quantizer_options")
        return definition(**options, parent=None) if _is_module(definition) else partial(definition, **options)


def _each_matrix(function: Callable[..., Any], w: jax.Array, *others: Any) -> Any:
    for _ in w.shape[:-2]:
        function = jax.vmap(function)
    return function(jnp.float32(w), *others)


def quantize_weights(
    w_IO: jax.Array, quantizer: str = "absmean", per_channel: bool = False, scale_group: int | None = None
) -> Quantized:
    """int8 codes, with a scale for each matrix, each output or each group. Leading axes hold separate matrices."""
    return Quantizer(quantizer, per_channel, scale_group).rounded(w_IO)
