"""`jax.jit` as a `Compute` asks for it: float32 that is float32, repeatable results on a GPU, and traces from disk."""

from collections.abc import Callable
from functools import cache, partial, wraps
from inspect import signature
from typing import Any

import jax
import jax.export

from bitnet_jax.backends.choosing import Compute
from bitnet_jax.backends.kernels import library
from bitnet_jax.system.recall import is_recalling, recalled

Function = Callable[..., Any]


def jit(compute: Compute, function: Function, **options: Any) -> Any:
    @wraps(function)
    def exact(*arguments: Any) -> Any:
        with compute.exact_floats():
            return function(*arguments)

    return jax.jit(exact, compiler_options=compute.compiler_options, **options)


def program(function: Function, static: tuple[int, ...] = (0,), results: tuple[type, ...] = ()) -> Any:
    """For a function whose first argument is static and has a `compute`. An argument named `caches` is donated.

    `results` are the named tuples that it returns without having been given one.
    """
    donated = [index for index, name in enumerate(signature(function).parameters) if name == "caches"]

    @wraps(function)
    def exact(owner: Any, *arguments: Any) -> Any:
        with owner.compute.exact_floats():
            return function(owner, *arguments)

    jitted = partial(jax.jit, exact, static_argnums=static, donate_argnums=donated)
    plain, with_options = jitted(), cache(lambda compute: jitted(compiler_options=compute.compiler_options))

    @wraps(function)
    def call(*arguments: Any) -> Any:
        compute = arguments[0].compute
        if not (compute.repeatable or (is_recalling() and compute.kernels)):
            return plain(*arguments)
        leaves, structure = jax.tree.flatten([None if at in static else each for at, each in enumerate(arguments)])
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):  # Only a whole program takes options.
            return plain(*arguments)
        if compute.repeatable:
            return with_options(compute)(*arguments)
        for kind in {*results, *map(type, jax.tree.leaves(arguments, _is_named_tuple))}:
            _register(kind)
        fixed = tuple(each if at in static else None for at, each in enumerate(arguments))
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        return _exported(exact, fixed, structure, shapes, tuple(donated))(*leaves)

    call.jitted = plain  # type: ignore[attr-defined]
    return call


def _is_named_tuple(node: Any) -> bool:
    return hasattr(node, "_fields")


@cache
def _register(kind: type) -> None:
    if _is_named_tuple(kind):
        jax.export.register_namedtuple_serialization(kind, serialized_name=kind.__qualname__)


@cache
def _exported(function: Function, fixed: tuple[Any, ...], structure: Any, shapes: Any, donated: tuple[int, ...]) -> Any:
    """The program as a function of its arrays. `fixed` has the static arguments, and `structure` the others."""

    def of_leaves(*leaves: Any) -> Any:
        pairs = zip(fixed, structure.unflatten(leaves), strict=True)
        return function(*(traced if own is None else own for own, traced in pairs))

    def export() -> bytes:
        ours = [*map(jax.export.DisabledSafetyCheck.custom_call, library.targets(fixed[0].compute.kernels).values())]
        exporting = jax.export.export(jax.jit(of_leaves), disabled_checks=ours)
        return bytes(exporting(*(jax.ShapeDtypeStruct(*each) for each in shapes)).serialize())

    content = recalled(f"{function.__qualname__} {fixed} {structure} {shapes}", export)
    places = structure.unflatten(range(len(shapes)))
    exported = jax.export.deserialize(bytearray(content))
    return jax.jit(exported.call, donate_argnums=jax.tree.leaves([places[index] for index in donated]))
