"""BitNet b1.58 in float64 NumPy, written from the recipe and sharing no code with the package."""

import numpy as np


def ternary(w):
    scale = max(np.abs(w).mean(), 1e-5)
    return np.clip(np.rint(w / scale), -1, 1) * scale


def eight_bit(x):
    scale = 127 / np.maximum(np.abs(x).max(-1, keepdims=True), 1e-5)
    return np.clip(np.rint(x * scale), -128, 127) / scale


def bit_linear(x, w):
    return eight_bit(x) @ ternary(w)


def rms_norm(x, gain, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gain


def rope(x, base):
    """x is [tokens, heads, size]; each pair (i, i + size / 2) turns as one complex number."""
    half = x.shape[-1] // 2
    angles = np.arange(len(x))[:, None, None] / base ** (np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def attention(q, k, v, window=None):
    out = np.zeros_like(q)
    group = q.shape[1] // k.shape[1]
    for token, head in np.ndindex(q.shape[:2]):
        seen = slice(max(0, token + 1 - window) if window else 0, token + 1)
        scores = k[seen, head // group] @ q[token, head] / np.sqrt(q.shape[-1])
        weights = np.exp(scores - scores.max())
        out[token, head] = weights / weights.sum() @ v[seen, head // group]
    return out


def gate_activation(x, name):
    return np.maximum(x, 0) ** 2 if name == "relu2" else x / (1 + np.exp(-x))


def logits(params, config, ids, linear=bit_linear, rope=rope):
    embedding = np.asarray(params["embedding"], np.float64)
    x = embedding[ids]
    for index in range(config.layers):
        w = {name: np.asarray(*layer.values(), np.float64)[index] for name, layer in params["blocks"].items()}
        h = rms_norm(x, w["attention_norm"])
        q, k, v = (linear(h, w[name]).reshape(len(ids), -1, config.head_size) for name in ("query", "key", "value"))
        joined = attention(rope(q, config.rope_base), rope(k, config.rope_base), v, config.window).reshape(x.shape)
        x = x + linear(rms_norm(joined, w["attention_sub_norm"]), w["output"])
        h = rms_norm(x, w["ffn_norm"])
        hidden = gate_activation(linear(h, w["gate"]), config.activation) * linear(h, w["up"])
        x = x + linear(rms_norm(hidden, w["ffn_sub_norm"]), w["down"])
    head = np.asarray(params.get("head", embedding), np.float64)
    return rms_norm(x, np.asarray(params["final_norm"]["gain"])) @ head.T


def log_softmax(x):
    x = np.asarray(x, np.float64) - np.max(x, -1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def kl_divergence(logits_p, logits_q):
    p, q = log_softmax(logits_p), log_softmax(logits_q)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def relative_error(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
