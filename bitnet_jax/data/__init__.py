"""Text files -> documents -> tokens (a TensorStore cache) -> batches (Grain). Importing it loads no JAX."""

from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.pipeline import evaluation_batches, training_batches
from bitnet_jax.data.preparation import encode_files, prepare
from bitnet_jax.data.sources import check_sources
from bitnet_jax.data.streams import TokenStream
from bitnet_jax.data.tokenizers import Tokenizer, planned_vocab_size, tokenizer_from_files

__all__ = [
    "Corpus",
    "TokenStream",
    "Tokenizer",
    "check_sources",
    "encode_files",
    "evaluation_batches",
    "planned_vocab_size",
    "prepare",
    "tokenizer_from_files",
    "training_batches",
]
