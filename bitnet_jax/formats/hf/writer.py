"""A StoredModel as a transformers folder, packed, with latent weights, or with codes times scales as floats."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bitnet_jax.formats.architectures import architecture_of
from bitnet_jax.formats.checksums import write_export_file
from bitnet_jax.formats.details import describe
from bitnet_jax.formats.hf.config import fits_bitlinear, write_config
from bitnet_jax.formats.hf.layout import gain_offset, hf_shape
from bitnet_jax.formats.hf.reader import CONFIG_FILE, OWN_TOKENIZER, WEIGHTS_FILE
from bitnet_jax.formats.hf.safetensors import write_safetensors
from bitnet_jax.formats.hf.tokenizer import token_ids, tokenizer_files
from bitnet_jax.formats.names import Part, hf_name, parts
from bitnet_jax.formats.tensor_files import PLAIN_TYPES, Chunks, TypeAndShape, json_bytes
from bitnet_jax.system.console import with_progress
from bitnet_jax.weights.latent import codes_and_scale, effective_weights, unambiguous_latent_weights
from bitnet_jax.weights.stored import StoredModel, row_ranges

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [{tags}]
---
# A {config.weights} language model with {parameters:,} parameters
Exported by bitnet_jax. {storage}
| | |
|---|---|
| architecture | {architecture} |
| layers | {config.layers} |
| width | {config.width} |
| FFN | {experts}{config.ffn}, gated by {config.activation} |
| heads | {config.heads}, with {config.kv_head_count} for keys and values |
| context | {config.context} tokens |
| vocabulary | {model.tokenizer.vocab_size:,} tokens ({model.tokenizer.kind}) |
| head | {head} |
## Use
From this folder, with `transformers`, `torch` and `accelerate` installed:
```python
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForCausalLM.from_pretrained(".")
output = model.generate(**tokenizer("the", return_tensors="pt"), max_new_tokens={new_tokens})
print(tokenizer.decode(output[0]))
```
Or with bitnet_jax: `bitnet-jax generate . --prompt the`
## Limits
- A runtime that ignores `hidden_act` or `tie_word_embeddings` may load this model and write nonsense.
- transformers reads text that spells a special token as that token, and bitnet_jax reads it as text.
- This card doesn't know the training data or the licence. Add them before you publish it.
"""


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
        layout = TypeAndShape(_float_type(model, part), hf_shape(part))
        if packed and part.kind == "projection":
            layout = TypeAndShape("U8", (part.shape[0] // 4, part.shape[1]))
            layouts[hf_name(part.layer, part.name, "weight_scale")] = TypeAndShape("F32", (1,))
        layouts |= {hf_name(part.layer, part.name, expert=expert): layout for expert in part.experts}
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
        yield model.gain(part.layer, part.name).T - gain_offset(model.config, part.name)
    else:
        read = unambiguous_latent_weights if fits_bitlinear(model.config) else effective_weights
        yield from (read(each).T for each in model.projection(part.layer, part.name).matrices)


def _chunks(model: StoredModel, packed: bool, layouts: dict[str, TypeAndShape]) -> Chunks:
    for part in with_progress("Writing", [*parts(model.config, model.vocab_size)], "tensors"):
        name = hf_name(part.layer, part.name)
        if packed and part.kind == "projection":
            codes_IO, scale = codes_and_scale(model.projection(part.layer or 0, part.name))
            first, second, third, fourth = np.split((codes_IO + np.int8(1)).view(np.uint8), 4, axis=1)
            yield name, (first | second << 2 | third << 4 | fourth << 6).T
            yield hf_name(part.layer, part.name, "weight_scale"), np.array([scale], "<f4")
        else:
            names = itertools.cycle(hf_name(part.layer, part.name, expert=expert) for expert in part.experts)
            for each, own in zip(_floats(model, part), names, strict=False):
                yield own, np.asarray(each, PLAIN_TYPES[layouts[own].type])


def model_card(model: StoredModel, packed: bool) -> str:
    config = model.config
    if config.weights == "float":
        storage = "The weights are float32."
    elif not fits_bitlinear(config):
        storage = "The projections are -1, 0 or 1 times their scales, stored as floats. bitnet_jax packs them again."
    elif packed:
        storage = "The projections hold -1, 0 or 1 at two bits a weight (BitNet b1.58), and are for inference only."
    else:
        storage = "The projections are latent floats, made ternary in each forward pass (BitNet b1.58), so they train."
    return _CARD.format(
        model=model,
        config=config,
        storage=storage,
        experts=f"{config.experts_per_token} of {config.experts} experts, each " if config.experts else "",
        tags="bitnet-jax, bitnet, ternary" if config.weights == "ternary" else "bitnet-jax",
        parameters=sum(math.prod(part.shape) for part in parts(config, model.vocab_size)),
        architecture=architecture_of(config).title,
        head="tied to the embedding" if config.tie_head else "untied",
        new_tokens=min(50, config.context // 2),
    )
