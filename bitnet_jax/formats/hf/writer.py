"""A StoredModel as a transformers folder, packed or with latent weights."""

from pathlib import Path

import numpy as np

from bitnet_jax.formats.checksums import write_export_file
from bitnet_jax.formats.details import describe
from bitnet_jax.formats.hf.config import write_config
from bitnet_jax.formats.hf.model_card import model_card
from bitnet_jax.formats.hf.reader import CONFIG_FILE, OWN_TOKENIZER, WEIGHTS_FILE
from bitnet_jax.formats.hf.safetensors import write_safetensors
from bitnet_jax.formats.hf.tokenizer import token_ids, tokenizer_files
from bitnet_jax.formats.names import hf_name, parts
from bitnet_jax.formats.tensor_files import Chunks, Layout, json_bytes
from bitnet_jax.weights.latent import codes_and_scale, unambiguous_latent_weights
from bitnet_jax.weights.stored import StoredModel, row_ranges


def write_transformers(model: StoredModel, folder: Path, packed: bool) -> None:
    files = {
        CONFIG_FILE: json_bytes(write_config(model.config, model.vocab_size, packed) | token_ids(model)),
        "README.md": model_card(model, packed).encode(),
        **tokenizer_files(model),
        **{OWN_TOKENIZER + name: content for name, content in model.tokenizer.to_files().items()},
    }
    (folder / OWN_TOKENIZER).mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    layouts = {}
    for part in parts(model.config, model.vocab_size):
        layout = Layout("F32", part.shape)
        if packed and part.kind == "projection":
            layout = Layout("U8", (part.shape[0] // 4, part.shape[1]))
            layouts[hf_name(part.layer, part.name, "weight_scale")] = Layout("F32", (1,))
        layouts[hf_name(part.layer, part.name)] = layout
    write_safetensors(folder / WEIGHTS_FILE, layouts, _chunks(model, packed))
    write_export_file(folder, describe(model), [*files, WEIGHTS_FILE])


def _chunks(model: StoredModel, packed: bool) -> Chunks:
    for kind, layer, name, shape in parts(model.config, model.vocab_size):
        stored_name = hf_name(layer, name)
        if kind == "table":
            yield from ((stored_name, np.asarray(model.table(name, rows), "<f4")) for rows in row_ranges(shape[0]))
        elif kind == "gain" or layer is None:
            yield stored_name, np.asarray(model.gain(layer, name), "<f4")
        elif packed:
            codes_IO, scale = codes_and_scale(model.projection(layer, name))
            first, second, third, fourth = np.split((codes_IO + np.int8(1)).view(np.uint8), 4, axis=1)
            yield stored_name, (first | second << 2 | third << 4 | fourth << 6).T
            yield hf_name(layer, name, "weight_scale"), np.array([scale], "<f4")
        else:
            yield stored_name, unambiguous_latent_weights(model.projection(layer, name)).T
