"""BitNet b1.58, for training and decoding alike. docs/model.md shows how to change it.

Axes: B batch, T tokens, S keys, D width, F the FFN's width, V vocabulary, H heads, K KV heads, E a head's size.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.ad_checkpoint import checkpoint_name

from bitnet_jax.config import ModelConfig
from bitnet_jax.config.plugins import DELTA_NET, Registry, architecture
from bitnet_jax.core.objectives import Head
from bitnet_jax.core.quant import FINISHED, Quantizer, einsum32, quantize_activations, ternary_matmul

Tree = dict[str, Any]

INIT_STD = 0.02
ACTIVATIONS = {"silu": jax.nn.silu, "relu2": lambda x: jnp.square(jax.nn.relu(x))}
REMAT_POLICIES = {"full": None, "matmuls": jax.checkpoint_policies.save_only_these_names("projection")}


class Layer(struct.PyTreeNode):
    """`index` is traced, so that the layers share one program. `kind` is static, so a block can branch on it."""

    index: Any
    kind: str = struct.field(pytree_node=False)


def layer_at(config: ModelConfig, index: int) -> Layer:
    return Layer(index, config.layer_type(index))


class Positions(struct.PyTreeNode):
    """Where each token stands. With a KV cache, `count_B` tokens of each row are real, and continue `cache_row_B`."""

    index_BT: jax.Array
    cos_BTE: jax.Array
    sin_BTE: jax.Array
    document_start_BT: jax.Array | None = None
    count_B: jax.Array | None = None
    cache_row_B: jax.Array | None = None
    window: int | None = struct.field(pytree_node=False, default=None)

    @property
    def first_visible_BT(self) -> jax.Array:
        start_BT = jnp.zeros_like(self.index_BT) if self.window is None else self.index_BT + 1 - self.window
        return jnp.maximum(start_BT, 0 if self.document_start_BT is None else self.document_start_BT)


def locate(config: ModelConfig, document_start_BT: jax.Array, index_BT: jax.Array | None = None) -> Positions:
    index_BT = jnp.arange(document_start_BT.shape[1])[None] if index_BT is None else index_BT
    half, scaling = config.rope_size // 2, config.rope_scaling
    frequencies = config.rope_base ** (-jnp.arange(half, dtype=jnp.float32) / half)
    frequencies /= jnp.array(scaling.slowdowns(config.rope_size, config.rope_base) if scaling else 1, jnp.float32)
    angles, amplitude = index_BT[..., None] * frequencies, scaling.amplitude if scaling else 1
    cos, sin = amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)
    return Positions(index_BT, cos, sin, document_start_BT if config.document_mask else None, window=config.window)


def rotate(x_BTHE: jax.Array, positions: Positions) -> jax.Array:
    """RoPE on a head's first n values, pairing i with i + n / 2 as transformers does."""
    cos, sin = positions.cos_BTE[:, :, None], positions.sin_BTE[:, :, None]
    a, b, rest = jnp.split(x_BTHE.astype(jnp.float32), [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x_BTHE.dtype)


class KVCache(NamedTuple):
    """A ring: position p lives in slot p % S. Vectors are floats, or int8 times their scale."""

    keys_BKSE: jax.Array
    key_scales_BKS: jax.Array
    values_BKSE: jax.Array
    value_scales_BKS: jax.Array

    def append(self, k_BTKE: jax.Array, v_BTKE: jax.Array, positions: Any) -> tuple["KVCache", Any, Any, Any]:
        """The cache with the real tokens added, its keys and values [B, S, K, E], and each slot's position."""
        slots, end_B1 = self.keys_BKSE.shape[2], positions.index_BT[:, :1] + positions.count_B[:, None]
        slot_BT = jnp.where(positions.index_BT < end_B1, positions.index_BT % slots, slots)
        row_B, arrays, read = positions.cache_row_B, [], []
        where = (jnp.arange(len(slot_BT)) if row_B is None else row_B)[:, None], slice(None), slot_BT
        for vectors, scales, new in ((*self[:2], k_BTKE), (*self[2:], v_BTKE)):
            if vectors.dtype == jnp.int8:
                new, scale = quantize_activations(new)
                scales = scales.at[where].set(scale[..., 0], mode="drop", unique_indices=True)
            arrays += [vectors.at[where].set(new.astype(vectors.dtype), mode="drop", unique_indices=True), scales]
            vectors, scales = (array if row_B is None else array[row_B] for array in arrays[-2:])
            read.append((vectors * scales[..., None] if vectors.dtype == jnp.int8 else vectors).swapaxes(1, 2))
        return KVCache(*arrays), read[0], read[1], end_B1 - 1 - (end_B1 - 1 - jnp.arange(slots)) % slots


class RMSNorm(nn.Module):
    eps: float = 1e-5

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        x = x * jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + self.eps)
        return x * self.param("gain", nn.initializers.ones, x.shape[-1:], jnp.float32)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Arithmetic:
    dtype: Any = "float32"
    activation_bits: int | None = 8


class Weights(NamedTuple):
    """The latent `kernel` gets the gradient. Frozen weights have only `rounded`, and a float layer only `kernel`."""

    kernel: Any
    rounded: Any
    arithmetic: Arithmetic


class BitLinear(nn.Module):
    """A bias-free `nn.Dense` with ternary weights and int8 activations. In a block, it follows the model's config."""

    features: int
    dtype: Any = "float32"
    kernel_init: nn.initializers.Initializer = nn.initializers.normal(INIT_STD)
    writes_residual: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.multiply(x, weights := self.weights(x.shape[-1]))
        if adapter := self.variables["params"].get("adapter"):
            y = (y + low_rank(weights.arithmetic.dtype, x, adapter)).astype(y.dtype)
        return checkpoint_name(y, "projection")

    def weights(self, *inputs: int) -> Weights:
        if self.has_variable("params", "arithmetic"):  # A Transformer has quantized its kernel.
            return Weights(*(self.get_variable("params", name) for name in Weights._fields))
        kernel = self.param("kernel", self.kernel_init, (*inputs, self.features), jnp.float32)
        return Weights(kernel, Quantizer().rounded(kernel), Arithmetic(self.dtype))

    def multiply(self, x: jax.Array, weights: Weights) -> jax.Array:
        x = x.astype(self.result_dtype(weights.arithmetic))
        if weights.rounded is None:
            return einsum32("...i,io->...o", x, weights.kernel.astype(x.dtype)).astype(x.dtype)
        return ternary_matmul(x, weights.kernel, weights.rounded, weights.arithmetic.activation_bits)

    def result_dtype(self, arithmetic: Arithmetic) -> Any:
        """A trained model's residual stream outgrows float16."""
        return "float32" if self.writes_residual and arithmetic.dtype == "float16" else arithmetic.dtype


def low_rank(dtype: Any, x: jax.Array, adapter: Any) -> jax.Array:
    """LoRA. As in PEFT, its input isn't quantized."""
    x, a_IR, b_RO = (each.astype(dtype) for each in (x, *adapter))
    return einsum32("...r,ro->...o", einsum32("...i,ir->...r", x, a_IR).astype(dtype), b_RO)


class Sublayer(nn.Module):
    """The layers that it makes belong to its block, so their weights have short names such as blocks/query/kernel."""

    config: ModelConfig

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(self.config.norm_eps, name=name, parent=self.parent)

    def linear(self, name: str, features: int, writes_residual: bool = False, cls: Any = BitLinear) -> BitLinear:
        # What writes to the residual stream starts smaller, so that the stream's size doesn't grow with depth.
        init = nn.initializers.normal(INIT_STD / (2 * self.config.layers) ** 0.5 if writes_residual else INIT_STD)
        return cls(features, kernel_init=init, writes_residual=writes_residual, name=name, parent=self.parent)

    def rotated(self, x: jax.Array) -> jax.Array:
        return architecture("rotation").rotated(self.config, x) if self.config.rotation else x


class Attention(Sublayer):
    @nn.compact
    def __call__(self, x_BTD: jax.Array, positions: Positions, cache: KVCache | None) -> tuple[jax.Array, Any]:
        config, x_BTD, by_head = self.config, self.rotated(self.norm("attention_norm")(x_BTD)), x_BTD.shape[:2]
        q = self.linear("query", (1 + config.attention_gate) * config.attention_width)(x_BTD)
        q, *gate = jnp.split(q.reshape(*by_head, config.heads, -1), 1 + config.attention_gate, axis=-1)
        k, v = (self.linear(name, config.kv_head_count * config.head_size)(x_BTD) for name in ("key", "value"))
        k, v = (each.reshape(*by_head, -1, config.head_size) for each in (k, v))
        if config.qk_norm:
            q, k = self.norm("query_norm")(q).astype(v.dtype), self.norm("key_norm")(k).astype(v.dtype)
        out, cache = self.attend(q, k, v, positions, cache)
        out = (out * jax.nn.sigmoid(jnp.float32(*gate)) if gate else out).reshape(*by_head, -1)
        out = self.norm("attention_sub_norm")(out) if config.sub_norms else out
        return self.linear("output", config.width, writes_residual=True)(self.rotated(out)), cache

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, positions: Positions, cache: Any) -> Any:
        q, k, key_index_BS = rotate(q, positions), rotate(k, positions), positions.index_BT
        if cache is not None:
            cache, k, v, key_index_BS = cache.append(k, v, positions)
        distance_BTS = positions.index_BT[..., None] - key_index_BS[:, None]
        visible_BTS = (distance_BTS >= 0) & (key_index_BS[:, None] >= positions.first_visible_BT[..., None])
        q_BTKGE = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
        # With the keys given first, a row of scores is contiguous, and a GPU's softmax is one kernel.
        scores = einsum32("bske,btkge->bkgts", k.astype(q.dtype), q_BTKGE) * q.shape[3] ** -0.5
        probabilities = jax.nn.softmax(jnp.where(visible_BTS[:, None, None], scores, -1e30)).astype(q.dtype)
        return einsum32("bkgts,bske->btkge", probabilities, v.astype(q.dtype)).reshape(q.shape).astype(q.dtype), cache

    def empty_cache(self, batch: int, slots: int, dtype: str) -> Any:
        shape = batch, self.config.kv_head_count, slots, self.config.head_size
        return KVCache(*(array for _ in "kv" for array in (jnp.zeros(shape, dtype), jnp.ones(shape[:3], jnp.float32))))


LAYER_TYPES = Registry("model.layer_types", "register_layer_type", shipped=DELTA_NET, full_attention=Attention)
register_layer_type = LAYER_TYPES.add


class FeedForward(Sublayer):
    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        config, x_BTD = self.config, self.rotated(self.norm("ffn_norm")(x_BTD))
        hidden = self.gated(self.linear("gate", config.ffn)(x_BTD), self.linear("up", config.ffn)(x_BTD))
        hidden = self.norm("ffn_sub_norm")(hidden) if config.sub_norms else hidden
        return self.linear("down", config.width, writes_residual=True)(self.rotated(hidden))

    def gated(self, gate_BTF: jax.Array, up_BTF: jax.Array) -> jax.Array:
        """float32 until the sub-norm has shrunk the product: ReLU squared overflows float16."""
        return ACTIVATIONS[self.config.activation](gate_BTF.astype(jnp.float32)) * up_BTF


class Block(nn.Module):
    """What a block sows into "losses" is added to the loss, and what it sows into "metrics" is logged."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x_BTD: jax.Array, layer: Layer, positions: Positions, cache: Any = None) -> Any:
        dropout = nn.Dropout(self.config.dropout, deterministic=not self.has_rng("dropout"))
        # The residual stream stays float32, so that small updates to it survive in any precision.
        attended_BTD, cache = LAYER_TYPES.named(layer.kind)(self.config, name="attention")(x_BTD, positions, cache)
        x_BTD += dropout(attended_BTD)
        feed_forward = architecture("experts").Experts if self.config.experts else FeedForward
        return x_BTD + dropout(feed_forward(self.config, name="feed_forward")(x_BTD)), cache

    def empty_cache(self, layer: Layer, batch: int, slots: int, dtype: str) -> Any:
        return LAYER_TYPES.named(layer.kind)(self.config, parent=None).empty_cache(batch, slots, dtype)


class Transformer(nn.Module):
    """Token ids [B, T] to float32 logits. Dropout is on when `apply` is given a "dropout" key.

    Each tensor in "blocks" is stacked over the layers that have it, for a scan. A loaded model has a tuple of layers
    there instead, as slicing a stack would copy the weights for every token.
    """

    config: ModelConfig
    vocab_size: int
    eos_id: int = 0
    dtype: str = "float32"
    unroll: bool = False

    def setup(self) -> None:
        self.embedding = self._table("embedding")
        self.head_VD = self.embedding if self.config.tie_head else self._table("head")
        self.blocks = self.variable("params", "blocks", self._init_blocks)
        self.final_norm = RMSNorm(self.config.norm_eps)

    def __call__(self, tokens_BT: jax.Array) -> jax.Array:
        hidden_BTD, head = self.features(tokens_BT)
        return head.logits(hidden_BTD)

    def features(self, tokens_BT: jax.Array, document_start_BT: Any = None) -> tuple[jax.Array, Head]:
        if document_start_BT is None:  # The end-of-text token opens a document.
            document_start_BT = jax.lax.cummax((tokens_BT == self.eos_id) * jnp.arange(tokens_BT.shape[1]), axis=1)
        return self.read(tokens_BT, locate(self.config, document_start_BT))[0], self.head()

    def read(self, tokens_BT: jax.Array, positions: Positions, caches: Any = None) -> tuple[jax.Array, Any]:
        """The last hidden states, and the layers' caches with these tokens added."""
        x_BTD, caches = self.run_layers(self.embed(tokens_BT, positions), positions, caches)
        return self.finish(x_BTD), caches

    def embed(self, tokens_BT: jax.Array, positions: Positions) -> jax.Array:
        x_BTD = self.look_up(self.embedding, tokens_BT)
        return architecture("rotation").unrotated(self.config, x_BTD) if self.config.rotation else x_BTD

    def look_up(self, table_VD: Any, tokens_BT: jax.Array) -> jax.Array:
        return table_VD.rows(tokens_BT) if hasattr(table_VD, "rows") else table_VD[tokens_BT]

    def finish(self, x_BTD: jax.Array) -> jax.Array:
        return Sublayer(self.config, parent=None).rotated(self.final_norm(x_BTD)).astype(self.dtype)

    def head(self) -> Head:
        return Head(self.head_VD, self.logits)

    @nn.nowrap
    def logits(self, hidden: jax.Array, head_VD: Any) -> jax.Array:
        """A pure function of its arguments and the config, as the loss calls it a chunk at a time."""
        return self.unembed(hidden, head_VD)

    @nn.nowrap
    def unembed(self, hidden: jax.Array, head_VD: Any) -> jax.Array:
        return einsum32("...d,vd->...v", hidden, head_VD.astype(hidden.dtype))

    @nn.nowrap
    def quantize(self, kernel: jax.Array, learned: Tree, progress: Any = FINISHED) -> Any:
        return Quantizer.of(self.config).rounded(kernel, learned, progress)

    @nn.nowrap
    def run_layer(self, params: Tree, layer: Layer, *inputs: Any, key: Any = None, mutable: Any = False) -> Any:
        """(x, positions, cache) to (x, cache, what was sown). The scan, LoRA, streaming and conversion all call it."""
        arithmetic = dict.fromkeys(projections(self.config), Arithmetic(self.dtype, self.config.activation_bits))
        params, rngs = with_entries(params, "arithmetic", arithmetic), {} if key is None else {"dropout": key}
        # Bound, as `apply` would switch off the caller's capture_intermediates.
        block = Block(self.config, parent=None).bind({"params": params}, rngs=rngs, mutable=mutable)
        x_BTD, cache = block(inputs[0], layer, *inputs[1:])
        return x_BTD, cache, {name: values for name, values in block.variables.items() if name != "params"}

    def run_layers(self, x_BTD: jax.Array, positions: Positions, caches: Any) -> tuple[jax.Array, Any]:
        config, blocks = self.config, flax.core.unfreeze(self.blocks.value)
        mutable = flax.core.scope.subtract_filters(self.scope.mutable, "params")  # type: ignore[union-attr]

        def run(x_BTD: jax.Array, inputs: tuple[Tree, Layer, Any, Any]) -> tuple[jax.Array, Any]:
            params, layer, key, cache = inputs
            x_BTD, cache, sown = self.run_layer(params, layer, x_BTD, positions, cache, key=key, mutable=mutable)
            return x_BTD, (cache, sown)

        if (is_stacked := isinstance(blocks, dict)) and not any(path[-1] == "rounded" for path in flatten_dict(blocks)):
            blocks = with_rounded(config, blocks, each_projection(config, self.quantize, blocks))
        layers = [layer_at(config, index) for index in range(config.layers)]
        are_alike = is_stacked and not config.float_layers and len({layer.kind for layer in layers}) == 1
        is_scan = are_alike and not (self.unroll or caches)
        if config.remat != "none":  # Outside a scan the compiler would merge each recomputation with the first pass.
            run = jax.checkpoint(run, policy=REMAT_POLICIES[config.remat], prevent_cse=not is_scan)
        keys = jax.random.split(self.make_rng("dropout"), config.layers) if self.has_rng("dropout") else None
        if is_scan:
            stacked = layers[0].replace(index=jnp.arange(config.layers))
            x_BTD, (_, sown) = jax.lax.scan(run, x_BTD, (blocks, stacked, keys, None))
        else:
            run, outputs = jax.jit(run), []  # Jitted, so that it is traced once for all the layers of a kind.
            for index, params in enumerate(_unstack(config, blocks) if is_stacked else blocks):
                key, cache = (None if each is None else each[index] for each in (keys, caches))
                x_BTD, output = run(x_BTD, (params, layers[index], key, cache))
                outputs.append(output)
            caches, sown = tuple(cache for cache, _ in outputs), stack_sown([sown for _, sown in outputs])
        for collection, values in sown.items():
            self.put_variable(collection, "blocks", values)
        return x_BTD, caches

    @nn.nowrap
    def _table(self, name: str) -> Any:
        """A loaded model's table is compact, and would fail `param`'s check of its shape."""
        if self.has_variable("params", name):
            return self.get_variable("params", name)
        return self.param(name, nn.initializers.normal(INIT_STD), (self.vocab_size, self.config.width), jnp.float32)

    @nn.nowrap
    def _init_blocks(self) -> Tree:
        config, keys = self.config, jax.random.split(self.make_rng("params"), self.config.layers)
        blocks, holders = Tree(), layers_by_name(config)
        for layers in set(holders.values()):
            stacked = layer_at(config, layers[0]).replace(index=jnp.array(layers))
            params = jax.vmap(partial(init_block, config))(stacked, keys[stacked.index])["params"]
            blocks |= {name: own for name, own in params.items() if holders[name] == layers}
        return with_learned(config, blocks, keys[0])


def init_block(config: ModelConfig, layer: Layer, key: jax.Array) -> Any:
    inputs = jnp.zeros((1, 1, config.width)), layer, locate(config, jnp.zeros((1, 1), jnp.int32))
    return Block(config, parent=None).init(key, *inputs, mutable=True)


def projections(config: ModelConfig) -> list[str]:
    """The name of each BitLinear in a block of any kind, such as "query"."""
    return [*_trace_names.eval_shape(config)[0]]


def layers_by_name(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """For each name at the top of "blocks", the layers that have it. Those are the rows of its stack."""
    return dict([*_trace_names.eval_shape(config)[1]])


@partial(jax.jit, static_argnums=0)  # For the cache, which `jax.clear_caches` empties after an edit in a notebook.
def _trace_names(config: ModelConfig) -> Any:
    linears, kinds = OrderedDict[str, None](), [layer_at(config, index).kind for index in range(config.layers)]

    def record(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        if isinstance(context.module, BitLinear) and context.method_name == "__call__":
            linears["/".join(context.module.path)] = None
        return call(*arguments, **options)

    with nn.intercept_methods(record):
        names = {kind: init_block(config, Layer(0, kind), jax.random.key(0))["params"] for kind in dict.fromkeys(kinds)}
    held = ((name, tuple(i for i, k in enumerate(kinds) if name in names[k])) for own in names.values() for name in own)
    return linears, OrderedDict.fromkeys(held)


def each_projection(config: ModelConfig, function: Callable[[jax.Array, Tree], Any], blocks: Tree) -> Tree:
    """`function(stacked kernel, the quantizer's parameters)` of each projection that is quantized, by name."""
    names = [name for name in projections(config) if config.weights != "float" and name not in config.float_projections]
    return {name: function((own := entries(blocks, name))["kernel"], own.get("quantizer", {})) for name in names}


def entries(blocks: Tree, name: str) -> Tree:
    return reduce(dict.__getitem__, name.split("/"), blocks)


def with_entries(blocks: Tree, key: str, values: Tree) -> Tree:
    """Sets `key` in the parameters of each projection that `values` names."""
    return unflatten_dict(flatten_dict(blocks) | {(*name.split("/"), key): value for name, value in values.items()})


def with_kernels(config: ModelConfig, blocks: Tree, kernels: Tree) -> Tree:
    """The layers of `config.float_layers` keep their own."""
    if config.float_layers:
        is_float = {name: jnp.array([*map(config.is_float, own)]) for name, own in layers_by_name(config).items()}
        old = {name: (is_float[name.split("/")[0]], entries(blocks, name)["kernel"]) for name in kernels}
        kernels = {name: jax.vmap(jnp.where)(*old[name], new) for name, new in kernels.items()}
    return with_entries(blocks, "kernel", kernels)


def with_rounded(config: ModelConfig, blocks: Tree, rounded: Tree, progress: Any = FINISHED) -> Tree:
    """The blocks as BitLinear reads them: with quantized weights, and surrogate kernels that take their gradient."""
    surrogates = each_projection(config, partial(Quantizer.of(config).surrogate, progress=progress), blocks)
    return with_entries(with_kernels(config, blocks, surrogates), "rounded", rounded)


def with_learned(config: ModelConfig, blocks: Tree, key: jax.Array) -> Tree:
    """Adds the quantizer's own parameters, where it has any and they aren't there yet."""
    keys = map(partial(jax.random.fold_in, key), itertools.count())
    learned = each_projection(config, lambda kernel, old: Quantizer.of(config).init(kernel, next(keys)) | old, blocks)
    return with_entries(blocks, "quantizer", {name: own for name, own in learned.items() if own})


def stack_sown(by_layer: Sequence[Tree]) -> Tree:
    """Each value that was sown, stacked over the layers that sowed it."""
    flat = [flatten_dict(sown) for sown in by_layer]
    values = {path: [own[path] for own in flat if path in own] for layer in flat for path in layer}
    return unflatten_dict({path: jax.tree.map(lambda *each: jnp.stack(each), *own) for path, own in values.items()})


def _unstack(config: ModelConfig, blocks: Tree) -> list[Tree]:
    layers, holders = [Tree() for _ in range(config.layers)], layers_by_name(config)
    for name, (leaves, structure) in zip(blocks, map(jax.tree.flatten, blocks.values()), strict=True):
        for index, *row in zip(holders.get(name, range(config.layers)), *map(jnp.unstack, leaves), strict=True):
            layers[index][name] = jax.tree.unflatten(structure, row)
    floats = dict.fromkeys(projections(config))
    return [with_entries(own, "rounded", floats) if config.is_float(index) else own for index, own in enumerate(layers)]
