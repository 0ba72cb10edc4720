"""The model's tensors, found by tracing it. Sharding, packing, LoRA, the formats, sizes and FLOPs follow from them."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.schema import QUANTIZATION_SETTINGS
from bitnet_jax.core.model import Attention, BitLinear, Layer, Transformer, Tree, init_block, layer_at, projections
from bitnet_jax.core.step import SOWN
from bitnet_jax.errors import InputError


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tensor:
    """A "projection" is a BitLinear's kernel, [..., inputs, outputs]. A "table" is the embedding or the head."""

    kind: Literal["projection", "table", "float"]
    path: tuple[str, ...]
    """In the parameters of a block, or of the model outside its blocks."""
    shape: tuple[int, ...]
    writes_residual: bool = False
    input: int = 0
    """The projections that read the same array have the same number."""

    @property
    def name(self) -> str:
        """Such as "query", "ffn_norm" or "attention/temperature"."""
        return "/".join(self.path).removesuffix("/kernel" if self.kind == "projection" else "/gain")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Blocks:
    tensors: tuple[Tensor, ...]
    windows: tuple[int | None, ...]


class Outline(Transformer):
    """The model with a trivial block, which is quick to trace and still depends on all that a block is given."""

    @nn.nowrap
    def run_layer(self, params: Tree, layer: Layer, *inputs: Any, key: Any = None, mutable: Any = False) -> Any:
        x_BTD, positions = inputs[:2]
        place_BT = jnp.sin(positions.first_visible_BT) + positions.cos_BTE.mean(-1)
        x_BTD = jnp.sin(
            x_BTD + place_BT[..., None] + params["gain"] + layer.index + zlib.crc32(layer.kind.encode()) % 7
        )
        return x_BTD, None, {}

    @nn.nowrap
    def _init_blocks(self) -> Tree:
        return {"gain": jnp.zeros(self.config.layers), "rounded": None}


def block_tensors(config: ModelConfig, kind: str) -> list[Tensor]:
    """One layer's, in the order in which the block makes them."""
    return [tensor for tensor in _trace_blocks.eval_shape(config).tensors if tensor.kind == kind]


def outer_tensors(config: ModelConfig, vocab_size: int, kind: str) -> list[Tensor]:
    return [tensor for tensor in _trace_outline.eval_shape(config, vocab_size) if tensor.kind == kind]


def projection_shapes(config: ModelConfig) -> dict[str, Any]:
    return {tensor.name: tensor.shape for tensor in block_tensors(config, "projection")}


def quantized_names(config: ModelConfig) -> list[str]:
    """The projections that are quantized, in every layer but those of `config.float_layers`."""
    return [name for name in projection_shapes(config) if name not in config.float_projections] * (
        config.weights != "float"
    )


def attention_windows(config: ModelConfig) -> tuple[int | None, ...]:
    """Each layer's. None also stands for one that is known only when the layer runs."""
    return _trace_blocks.eval_shape(config).windows


def init_params(model: Transformer, key: jax.Array) -> Tree:
    return dict(Transformer(model.config, model.vocab_size).init(key, jnp.zeros((1, 1), jnp.int32))["params"])


def projection_weights(config: ModelConfig) -> int:
    return config.layers * sum(map(math.prod, projection_shapes(config).values()))


def parameter_count(config: ModelConfig, vocab_size: int) -> int:
    """Of the model itself, embedding included, and neither its adapters nor what its quantizer learns."""
    outer = [*outer_tensors(config, vocab_size, "table"), *outer_tensors(config, vocab_size, "float")]
    floats = outer + config.layers * block_tensors(config, "float")
    return projection_weights(config) + sum(math.prod(tensor.shape) for tensor in floats)


def forward_flops(config: ModelConfig, vocab_size: int) -> dict[str, float]:
    """Of one token's forward matmuls, every expert's included. Attention counts only the keys that are visible."""
    kernels = [each.shape for each in block_tensors(config, "float") if each.path[-1] == "kernel"]
    spans = [min(window or config.context, config.context) for window in attention_windows(config)]
    keys = sum(span - span * (span - 1) / (2 * config.context) for span in spans)
    return {
        "projections": 2 * (projection_weights(config) + config.layers * sum(map(math.prod, kernels))),
        "attention": 4 * config.attention_width * keys,
        "head": 2 * config.width * vocab_size,
    }


# These two are jitted for the cache, which `jax.clear_caches` empties after an edit in a notebook.
@partial(jax.jit, static_argnums=0)
def _trace_blocks(config: ModelConfig) -> _Blocks:
    layers = [layer_at(config, index) for index in range(config.layers)]
    traces = {kind: _trace_block(config, layer) for kind, layer in {each.kind: each for each in layers}.items()}
    (tensors, _), *others = traces.values()
    if any(
        {(each.path, each.shape) for each in own} != {(each.path, each.shape) for each in tensors} for own, _ in others
    ):
        raise InputError(f"The layers are stored as one stack, so give the kinds {', '.join(traces)} the same tensors.")
    return _Blocks(tensors, tuple(traces[layer.kind][1] for layer in layers))


def _trace_block(config: ModelConfig, layer: Layer) -> tuple[tuple[Tensor, ...], int | None]:
    inputs, linears, windows = [], {}, list[Any]()

    def record(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        if isinstance(module := context.module, BitLinear) and context.method_name == "multiply":
            inputs.append(arguments[0])
            linears[*module.path, "kernel"] = module.writes_residual, [*map(id, inputs)].index(id(arguments[0]))
        if isinstance(module, Attention) and context.method_name == "attend":
            windows.extend(each.window for each in (*arguments, *options.values()) if hasattr(each, "window"))
        return call(*arguments, **options)

    with nn.intercept_methods(record):
        variables = init_block(config, layer.replace(index=jnp.int32(layer.index)), jax.random.key(0))
    _refuse_lost_values(variables)
    tensors = tuple(
        Tensor("projection" if path in linears else "float", path, leaf.shape, *linears.get(path, ()))
        for path, leaf in flatten_dict(variables["params"]).items()
    )
    return tensors, max(windows) if windows and all(isinstance(each, int) for each in windows) else None


@partial(jax.jit, static_argnums=(0, 1))
def _trace_outline(config: ModelConfig, vocab_size: int) -> list[Tensor]:
    def refuse_linear(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        is_usual = not config.changed_settings.keys() & {"weights", *QUANTIZATION_SETTINGS}
        if isinstance(context.module, BitLinear) and not is_usual:
            raise InputError(
                f"The BitLinear {context.module.name} is outside the blocks, where it can't follow model.weights or "
                "the quantizer's settings. Move it into a block, or use nn.Dense."
            )
        return call(*arguments, **options)

    projections(config)  # Traced first, as its BitLinears are a block's.
    with nn.intercept_methods(refuse_linear):
        variables = Outline(config, vocab_size).init(jax.random.key(0), jnp.zeros((1, 1), jnp.int32), mutable=True)
    _refuse_lost_values(variables)
    return [
        Tensor("table" if path in (("embedding",), ("head",)) else "float", path, leaf.shape)
        for path, leaf in flatten_dict(variables["params"]).items()
        if path[0] != "blocks"
    ]


def _refuse_lost_values(variables: Any) -> None:
    for collection, *path in flatten_dict(variables):
        is_for_looking = collection == "intermediates" and "loss" not in path[-1]
        if collection not in ("params", *SOWN) and not is_for_looking:
            raise InputError(
                f'The model puts {path[-1]} in the collection "{collection}", which training would drop. Sow a loss '
                'into "losses" and a number to log into "metrics", and keep weights in self.param.'
            )
