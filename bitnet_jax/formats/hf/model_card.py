"""The README.md of an exported folder. Exports get published, so it holds no path and none of the user's text."""

import math

from bitnet_jax.formats.architectures import ARCHITECTURES, architecture_of
from bitnet_jax.formats.hf.config import fits_bitlinear
from bitnet_jax.formats.names import parts
from bitnet_jax.weights.stored import StoredModel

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
| FFN | {config.ffn}, gated by {config.activation} |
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
        tags="bitnet-jax, bitnet, ternary" if config.weights == "ternary" else "bitnet-jax",
        parameters=sum(math.prod(part.shape) for part in parts(config, model.vocab_size)),
        architecture=ARCHITECTURES[architecture_of(config)].title,
        head="tied to the embedding" if config.tie_head else "untied",
        new_tokens=min(50, config.context // 2),
    )
