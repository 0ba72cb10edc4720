"""A frozen base's packed layers, and the fingerprints that tie adapters to it. Runs store these, so none may change."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bitnet_jax.errors import InputError
from bitnet_jax.model import Tree
from bitnet_jax.model.shapes import norm_sizes, projection_shapes
from bitnet_jax.quant import pack
from bitnet_jax.weights.rows import row_ranges
from bitnet_jax.weights.stored import BaseIdentity, StoredModel


def read_base(stored: StoredModel, take_layer: Callable[[int, Tree], object] = lambda *_: None) -> BaseIdentity:
    """Read the model once, handing over each layer as a block's variables.

    One fingerprint is of the codes, which a packed export shares. A model with latent weights has a second one, of
    those: another machine may round a few of them the other way.
    """
    config = stored.config
    settings: list[object] = [config.heads, config.activation, config.activation_bits, config.tie_head]
    settings += [float(np.float32(value)) for value in (config.rope_base, config.norm_eps)]
    floats = hashlib.sha256(json.dumps(settings).encode() + _bytes(stored.gain(None, "final_norm")).tobytes())
    of_codes, of_latent = hashlib.sha256(), hashlib.sha256(f"{config.quantizer} {config.per_channel}".encode())
    for name in ("embedding", "head")[: 2 - config.tie_head]:
        for rows in row_ranges(stored.vocab_size):
            floats.update(_bytes(stored.table(name, rows)))
    digests = [of_codes]
    for index in range(config.layers):
        layer: Tree = {"params": {}, "quantized": {}}
        for name in norm_sizes(config):
            layer["params"][name] = {"gain": np.asarray(stored.gain(index, name), np.float32)}
            floats.update(_bytes(layer["params"][name]["gain"]))
        for name in projection_shapes(config):
            if stored.packed:
                packed = stored.packed(index, name)
            else:
                latent, ternary = stored.projection(index, name)
                assert ternary is not None
                packed = pack(ternary)
                if latent is not None:
                    of_latent.update(_bytes(latent))
                    digests = [of_codes, of_latent]
            of_codes.update(np.asarray(packed.words).data)
            of_codes.update(_bytes(np.asarray(packed.scale_O)))
            layer["quantized"][name] = {"kernel": packed}
        take_layer(index, layer)
    return identity_of(stored, [hashlib.sha256(floats.digest() + each.digest()).hexdigest() for each in digests])


def identity_of(stored: StoredModel, fingerprints: list[str]) -> BaseIdentity:
    path = Path(stored.origin).expanduser()
    return BaseIdentity(str(path.resolve()) if path.exists() else stored.origin, stored.stamp, fingerprints)


def refuse_adapters(stored: StoredModel) -> None:
    if stored.adapters:
        raise InputError(
            f"{stored.origin} has LoRA adapters, which would be dropped here. Name its base "
            f"({stored.adapters.base.origin}), or an export of it made with --merge."
        )


def check_base(stored: StoredModel) -> None:
    refuse_adapters(stored)
    if stored.config.weights != "ternary":
        raise InputError(
            f"LoRA needs a ternary base, and {stored.origin} has float weights. Rounding them would ruin it: first "
            "turn it ternary by continued training, as the preset smollm2_ternary does."
        )


def check_same_base(trained_on: BaseIdentity, found: BaseIdentity, fix: str) -> None:
    if not set(trained_on.fingerprints) & set(found.fingerprints):
        raise InputError(
            f"{found.origin} isn't the base that these adapters were trained on. That was {trained_on.origin}, with "
            f"the fingerprint {trained_on.fingerprints[0][:16]}, and this has {found.fingerprints[0][:16]}. {fix}"
        )


def _bytes(values: np.ndarray) -> memoryview:
    return np.ascontiguousarray(values, "<f4").data
