"""The model's tensors, found by tracing it. Sharding, packing, LoRA, the formats, sizes and FLOPs follow from them."""

import ast
import dataclasses
import math
import zlib
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.architecture import LINEAR_ATTENTION
from bitnet_jax.config.schema import QUANTIZATION_SETTINGS
from bitnet_jax.core.model import (
    Attention,
    BitLinear,
    Layer,
    Transformer,
    Tree,
    init_block,
    layer_at,
    layers_by_name,
    projections,
)
from bitnet_jax.core.step import SOWN
from bitnet_jax.errors import InputError
from bitnet_jax.system.recall import is_recalling, recalled


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tensor:
    """A "projection" is a BitLinear's kernel, [..., inputs, outputs]. A "table" is the embedding or the head."""

    kind: Literal["projection", "table", "float"]
    path: tuple[str, ...]
    """In the parameters of a block, or of the model outside its blocks."""
    shape: tuple[int, ...]
    writes_residual: bool = False
    input: str = ""
    """The name of the first projection that reads the same array."""
    matrices_per_token: int = 1
    """Of a stack of experts: how many of them a token is multiplied by."""
    layers: tuple[int, ...] = ()
    """Those that have it, in the order of its stack."""

    @property
    def name(self) -> str:
        """Such as "query", "ffn_norm" or "attention/temperature"."""
        return "/".join(self.path).removesuffix("/kernel" if self.kind == "projection" else "/gain")

    @property
    def size(self) -> int:
        """Over all the layers."""
        return max(len(self.layers), 1) * math.prod(self.shape)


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


def block_tensors(config: ModelConfig, kind: str, layer: int | None = None) -> list[Tensor]:
    """One `layer`'s, or else those that any layer has, in the order in which the blocks make them."""
    found = _blocks(config).tensors
    return [tensor for tensor in found if tensor.kind == kind and layer in (None, *tensor.layers)]


def layers_with(config: ModelConfig, name: str) -> tuple[int, ...]:
    return layers_by_name(config).get(name.split("/")[0], tuple(range(config.layers)))


def first_of_kind(config: ModelConfig, layer: Layer) -> int:
    """A layer with the same tensors, whose index isn't traced."""
    return next(index for index in range(config.layers) if layer_at(config, index).kind == layer.kind)


def one_of_each_kind(config: ModelConfig) -> list[Layer]:
    firsts = {first_of_kind(config, layer_at(config, index)) for index in range(config.layers)}
    return [layer_at(config, index) for index in sorted(firsts)]


def rows_in_stacks(config: ModelConfig, layer: Layer) -> dict[str, Any]:
    """For each name at the top of "blocks" that the layer has, its row in that stack. The index may be traced."""
    alike = first_of_kind(config, layer)
    held = {name: layers for name, layers in layers_by_name(config).items() if alike in layers}
    return {
        name: layer.index if len(layers) == config.layers else sum(layer.index > each for each in layers)
        for name, layers in held.items()
    }


def layer_of(config: ModelConfig, blocks: Tree, layer: Layer) -> Tree:
    """One layer's part of arrays that are stacked as "blocks" is."""
    rows = rows_in_stacks(config, layer)
    return {name: jax.tree.map(itemgetter(rows[name]), stack) for name, stack in blocks.items() if name in rows}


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
    """Each layer's. None also stands for one that is known only when the layer runs, and 0 for no attention."""
    return _blocks(config).windows


def init_params(model: Transformer, key: jax.Array) -> Tree:
    return dict(Transformer(model.config, model.vocab_size).init(key, jnp.zeros((1, 1), jnp.int32))["params"])


def projection_weights(config: ModelConfig) -> int:
    return sum(tensor.size for tensor in block_tensors(config, "projection"))


def parameter_count(config: ModelConfig, vocab_size: int) -> int:
    """Of the model itself, embedding included, and neither its adapters nor what its quantizer learns."""
    outer = [*outer_tensors(config, vocab_size, "table"), *outer_tensors(config, vocab_size, "float")]
    return projection_weights(config) + sum(tensor.size for tensor in outer + block_tensors(config, "float"))


def active_weights(config: ModelConfig) -> int:
    """Those of the projections that one token is multiplied by."""
    found = block_tensors(config, "projection")
    return sum(len(each.layers) * each.matrices_per_token * math.prod(each.shape[-2:]) for each in found)


def forward_flops(config: ModelConfig, vocab_size: int) -> dict[str, float]:
    """Of one token's forward matmuls. Attention counts only the keys that are visible."""
    kernels = sum(each.size for each in block_tensors(config, "float") if each.path[-1] == "kernel")
    spans = [min(window or config.context, config.context) for window in attention_windows(config) if window != 0]
    keys = sum(span - span * (span - 1) / (2 * config.context) for span in spans)
    states = config.resolved["layer_types"].count(LINEAR_ATTENTION) * config.linear_sizes.value_width
    return {
        "projections": 2 * (active_weights(config) + kernels),
        "attention": 4 * config.attention_width * keys + 6 * states * config.linear_sizes.key_size,
        "head": 2 * config.width * vocab_size,
    }


def _blocks(config: ModelConfig) -> _Blocks:
    return _recalled_blocks(config) if is_recalling() else _trace_blocks.eval_shape(config)


@cache
def _recalled_blocks(config: ModelConfig) -> _Blocks:
    text = recalled(f"blocks {config}", lambda: repr(dataclasses.astuple(_trace_blocks.eval_shape(config))).encode())
    tensors, windows = ast.literal_eval(text.decode())
    return _Blocks(tuple(Tensor(*fields) for fields in tensors), windows)


# These two are jitted for the cache, which `jax.clear_caches` empties after an edit in a notebook.
@partial(jax.jit, static_argnums=0)
def _trace_blocks(config: ModelConfig) -> _Blocks:
    traces, tensors = {each.kind: _trace_block(config, each) for each in one_of_each_kind(config)}, dict[str, Any]()
    for kind, (own, _) in traces.items():
        for name in {each.path[0] for each in own}:
            shapes = {(each.path, each.shape) for each in own if each.path[0] == name}
            if tensors.setdefault(name, shapes) != shapes:
                raise InputError(
                    f"The layers' {name} is stored as one stack, and has other tensors or shapes in {kind} layers. "
                    "Give it another name there."
                )
    found = {each.path: each for own, _ in traces.values() for each in own}.values()
    stacked = (dataclasses.replace(each, layers=layers_with(config, each.path[0])) for each in found)
    return _Blocks(tuple(stacked), tuple(traces[layer_at(config, index).kind][1] for index in range(config.layers)))


def _trace_block(config: ModelConfig, layer: Layer) -> tuple[tuple[Tensor, ...], int | None]:
    readers, linears, windows = dict[int, tuple[str, Any]](), dict[Any, Any](), list[Any]()

    def record(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        if isinstance(module := context.module, BitLinear) and context.method_name.startswith("multiply"):
            first, _ = readers.setdefault(id(arguments[0]), ("/".join(module.path), arguments[0]))
            rows = arguments[0].shape[1] if context.method_name == "multiply_groups" else None  # Of the one token.
            linears.setdefault((*module.path, "kernel"), (module.writes_residual, first, rows))
        if isinstance(module, Attention) and context.method_name == "attend":
            windows.extend(each.window for each in (*arguments, *options.values()) if hasattr(each, "window"))
        return call(*arguments, **options)

    with nn.intercept_methods(record):
        variables = init_block(config, layer.replace(index=jnp.int32(layer.index)), jax.random.key(0))
    _refuse_lost_values(variables)

    def described(path: tuple[str, ...], shape: tuple[int, ...]) -> Tensor:
        if path not in linears:
            return Tensor("float", path, shape)
        writes_residual, first, rows = linears[path]
        return Tensor("projection", path, shape, writes_residual, first, rows or math.prod(shape[:-2]))

    tensors = tuple(described(path, leaf.shape) for path, leaf in flatten_dict(variables["params"]).items())
    return tensors, max(windows, default=0) if all(isinstance(each, int) for each in windows) else None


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
