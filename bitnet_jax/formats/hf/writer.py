"""A StoredModel as a transformers folder, packed, with latent weights, or with codes times scales as floats."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bitnet_jax.formats.checksums import write_export_file
from bitnet_jax.formats.details import describe
from bitnet_jax.formats.hf.config import fits_bitlinear, write_config
from bitnet_jax.formats.hf.model_card import model_card
from bitnet_jax.formats.hf.reader import CONFIG_FILE, OWN_TOKENIZER, WEIGHTS_FILE
from bitnet_jax.formats.hf.safetensors import write_safetensors
from bitnet_jax.formats.hf.tokenizer import token_ids, tokenizer_files
from bitnet_jax.formats.names import Part, hf_name, parts
from bitnet_jax.formats.tensor_files import PLAIN_TYPES, Chunks, Layout, json_bytes
from bitnet_jax.system.console import with_progress
from bitnet_jax.weights.latent import codes_and_scale, effective_weights, unambiguous_latent_weights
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
        layout = Layout(_float_type(model, part), part.shape)
        if packed and part.kind == "projection":
            layout = Layout("U8", (part.shape[0] // 4, part.shape[1]))
            layouts[hf_name(part.layer, part.name, "weight_scale")] = Layout("F32", (1,))
        layouts[hf_name(part.layer, part.name)] = layout
    write_safetensors(folder / WEIGHTS_FILE, layouts, _chunks(model, packed, layouts))
    write_export_file(folder, describe(model), [*files, WEIGHTS_FILE])


def _float_type(model: StoredModel, part: Part) -> str:
    """A ternary model that can't be packed takes 16 bits where that is exact, as it is after `convert`."""
    if model.config.weights == "float" or fits_bitlinear(model.config):
        return "F32"
    for kind in ("BF16", "F16"):
        with np.errstate(over="ignore"):
            if all((each.astype(PLAIN_TYPES[kind]) == each).all() for each in _floats(model, part)):
                return kind
    return "F32"


def _floats(model: StoredModel, part: Part) -> Iterator[np.ndarray]:
    if part.kind == "table":
        yield from (model.table(part.name, rows) for rows in row_ranges(part.shape[0]))
    elif part.kind == "gain" or part.layer is None:
        yield model.gain(part.layer, part.name)
    else:
        read = unambiguous_latent_weights if fits_bitlinear(model.config) else effective_weights
        yield read(model.projection(part.layer, part.name)).T


def _chunks(model: StoredModel, packed: bool, layouts: dict[str, Layout]) -> Chunks:
    for part in with_progress("Writing", [*parts(model.config, model.vocab_size)], "tensors"):
        name = hf_name(part.layer, part.name)
        if packed and part.kind == "projection":
            codes_IO, scale = codes_and_scale(model.projection(part.layer or 0, part.name))
            first, second, third, fourth = np.split((codes_IO + np.int8(1)).view(np.uint8), 4, axis=1)
            yield name, (first | second << 2 | third << 4 | fourth << 6).T
            yield hf_name(part.layer, part.name, "weight_scale"), np.array([scale], "<f4")
        else:
            yield from ((name, np.asarray(each, PLAIN_TYPES[layouts[name].type])) for each in _floats(model, part))
