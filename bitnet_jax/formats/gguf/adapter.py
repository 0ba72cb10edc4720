"""LoRA adapters as a GGUF file, for llama.cpp's --lora."""

import json
from pathlib import Path

import numpy as np

from bitnet_jax.errors import BitnetError
from bitnet_jax.formats.architectures import gguf_architecture_of
from bitnet_jax.formats.details import describe
from bitnet_jax.formats.gguf.container import read_gguf, write_gguf
from bitnet_jax.formats.gguf.reader import DETAILS_KEY
from bitnet_jax.formats.gguf.writer import with_outputs_reordered
from bitnet_jax.formats.names import gguf_name
from bitnet_jax.formats.tensor_files import Layout
from bitnet_jax.lora.adapters import as_pairs
from bitnet_jax.weights.stored import StoredModel


def write_gguf_adapter(model: StoredModel, path: Path, title: str) -> None:
    """It is read back and compared."""
    adapters, tensors = model.adapters, {}
    assert adapters and adapters.lora.rank
    for layer in range(model.config.layers):
        for name, (a_LIR, b_LRO) in as_pairs(adapters.params).items():
            tensors[gguf_name(layer, name, "weight.lora_a")] = np.asarray(a_LIR[layer].T, "<f4")
            b_RO = with_outputs_reordered(model.config, name, b_LRO[layer])
            tensors[gguf_name(layer, name, "weight.lora_b")] = np.asarray(b_RO.T, "<f4")
    metadata = {
        "general.type": "adapter",
        "general.name": title,
        "adapter.type": "lora",
        "adapter.lora.alpha": float(adapters.lora.scale * adapters.lora.rank),
        DETAILS_KEY: json.dumps(describe(model)),
    }
    layouts = {name: Layout("F32", values.shape) for name, values in tensors.items()}
    write_gguf(path, gguf_architecture_of(model.config), metadata, layouts, tensors.items())
    written = read_gguf(path)[1]
    if not all(np.array_equal(written[name].values(), values) for name, values in tensors.items()):
        raise BitnetError("Read back, the adapters differ from their source, so the export was discarded.")
