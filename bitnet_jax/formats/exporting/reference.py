"""What transformers and llama.cpp compute, in NumPy and float64. An edit to the model doesn't reach this copy."""

from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from bitnet_jax.backends.tensors import layers_with
from bitnet_jax.config import ModelConfig, RopeScaling
from bitnet_jax.config.architecture import LINEAR_ATTENTION, sign_bytes
from bitnet_jax.core.model import Tree


def waves(config: ModelConfig) -> tuple[float, list[float]]:
    """RoPE's amplitude, and what each wave's frequency is divided by."""
    scaling = config.rope_scaling or RopeScaling("linear", 1)
    return scaling.amplitude, scaling.slowdowns(config.rope_size, config.rope_base)


def logits(config: ModelConfig, params: Tree, ids: np.ndarray) -> np.ndarray:
    x = _rotate(config, params["embedding"][ids].astype(np.float64), back=True)
    leaves = flatten_dict(params["blocks"]).items()
    stacks = {path[0]: stack for path, stack in leaves if path[1:] in ((), ("kernel",), ("gain",))}
    holders = {name: layers_with(config, name) for name in stacks}
    for layer in range(config.layers):
        w = {name: stacks[name][own.index(layer)] for name, own in holders.items() if layer in own}
        mix = _delta_net if config.layer_type(layer) == LINEAR_ATTENTION else _attention
        x = x + mix(config, w, _norm(config, x, w["attention_norm"]))
        x = x + _feed_forward(config, w, _norm(config, x, w["ffn_norm"]))
    hidden = _rotate(config, _norm(config, x, params["final_norm"]["gain"]))
    return hidden @ params["embedding" if config.tie_head else "head"].T


def _norm(config: ModelConfig, x: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
    return x if gain is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps) * gain


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _softmax(x: np.ndarray) -> np.ndarray:
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def _rotate(config: ModelConfig, x: np.ndarray, back: bool = False) -> np.ndarray:
    if not (block := config.rotation):
        return x
    signs = 1.0 - 2 * np.unpackbits(np.frombuffer(sign_bytes(config, x.shape[-1]), np.uint8), count=x.shape[-1])
    y = x if back else x * signs
    for span in 2 ** np.arange(block.bit_length() - 1):
        first, second = np.split(y.reshape(-1, 2 * span), 2, axis=1)
        y = np.hstack([first + second, first - second]).reshape(x.shape) / 2**0.5
    return y * signs if back else y


def _attention(config: ModelConfig, w: dict[str, Any], x: np.ndarray) -> np.ndarray:
    (amplitude, slowdowns), places, turned = waves(config), np.arange(len(x)), config.rope_size
    periods = config.rope_base ** (np.arange(0, turned, 2) / turned) * slowdowns
    turns, x = amplitude * np.exp(1j * places[:, None, None] / periods), _rotate(config, x)

    def heads(values: np.ndarray, turns: Any = 1, gain: np.ndarray | None = None) -> np.ndarray:
        """[heads, tokens, size]. RoPE is a product of complex numbers."""
        values = _norm(config, values.reshape(len(x), -1, config.head_size), gain)
        pairs = (values[..., : turned // 2] + 1j * values[..., turned // 2 : turned]) * turns
        values = np.concatenate([pairs.real, pairs.imag, values[..., turned:]], axis=-1)
        return np.repeat(values, config.heads // values.shape[1], axis=1).swapaxes(0, 1)

    q, gate = np.split((x @ w["query"]).reshape(len(x), config.heads, -1), [config.head_size], axis=-1)
    q, k = heads(q, turns, w.get("query_norm")), heads(x @ w["key"], turns, w.get("key_norm"))
    probabilities = _softmax(q @ k.mT / config.head_size**0.5 + np.where(places <= places[:, None], 0, -np.inf))
    mixed = (probabilities @ heads(x @ w["value"])).swapaxes(0, 1) * (_sigmoid(gate) if config.attention_gate else 1)
    return _rotate(config, _norm(config, mixed.reshape(len(x), -1), w.get("attention_sub_norm"))) @ w["output"]


def _delta_net(config: ModelConfig, w: dict[str, Any], x: np.ndarray) -> np.ndarray:
    sizes, turned = config.linear_sizes, _rotate(config, x)
    padded = np.pad(turned @ w["delta_qkv"], [(sizes.taps - 1, 0), (0, 0)])
    mixed = (np.lib.stride_tricks.sliding_window_view(padded, sizes.taps, axis=0) * w["delta_conv"].T).sum(-1)
    *keyed, v = np.split(mixed * _sigmoid(mixed), [sizes.key_width, 2 * sizes.key_width], axis=1)
    q, k = (each.reshape(len(x), sizes.key_heads, 1, -1).repeat(sizes.heads // sizes.key_heads, 1) for each in keyed)
    q, k = (each / np.sqrt((each * each).sum(-1, keepdims=True) + 1e-6) for each in (q, k))
    decays = np.exp(-np.exp(w["a_log"]) * np.logaddexp(0, x @ w["delta_decay"] + w["dt_bias"]))[..., None, None]
    betas, v = _sigmoid(x @ w["delta_beta"])[..., None, None], v.reshape(len(x), sizes.heads, 1, -1)
    state, out = np.zeros((sizes.heads, sizes.key_size, sizes.value_size)), np.empty_like(v)
    for token in range(len(x)):
        state = decays[token] * state
        state += k[token].mT * betas[token] * (v[token] - k[token] @ state)
        out[token] = q[token] @ state / sizes.key_size**0.5
    gate = turned @ w["delta_gate"]
    return (
        _rotate(config, _norm(config, out, w["delta_norm"]).reshape(gate.shape) * gate * _sigmoid(gate))
        @ w["delta_output"]
    )


def _feed_forward(config: ModelConfig, w: dict[str, Any], x: np.ndarray) -> np.ndarray:
    def gated(prefix: str, gain: Any) -> np.ndarray:
        gate, up = (_rotate(config, x) @ w[prefix + name] for name in ("gate", "up"))
        hidden = (gate * _sigmoid(gate) if config.activation == "silu" else np.maximum(gate, 0) ** 2) * up
        return _rotate(config, _norm(config, hidden, gain)) @ w[prefix + "down"]

    out = gated("", w.get("ffn_sub_norm"))
    if not config.experts:
        return out
    shares = _softmax(x @ w["router"])
    shares *= shares >= np.sort(shares)[:, -config.experts_per_token, None]
    out = np.einsum("ntd,tn->td", out, shares / shares.sum(-1, keepdims=True) if config.normalize_routing else shares)
    return (
        out + gated("shared_", w.get("shared_sub_norm")) * _sigmoid(x @ w["shared_router"])
        if config.shared_ffn
        else out
    )
