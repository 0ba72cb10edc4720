"""The peer: Hugging Face `tokenizers`, batch-encoding a file with a byte-level BPE of the same vocabulary."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bitnet_jax.data.tokenizers.pretrained import byte_alphabet
from bitnet_jax.errors import import_extra
from experiments.benchmarks.data_text import SEPARATOR

_BATCH_CHARACTERS = 4 << 20


def byte_level_json(token_bytes: Sequence[bytes]) -> str:
    """A tokenizer.json in GPT-2's style, the kind that the library is fastest on. Since 1.0 it can't train one."""
    letters = {value[0]: letter for letter, value in byte_alphabet().items()}
    by_rank = sorted(filter(None, token_bytes), key=lambda spelling: len(spelling.decode(errors="replace")) > 1)
    tokens = list(dict.fromkeys("".join(letters[value] for value in spelling) for spelling in by_rank))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    splits = ((token[:at], token[at:]) for token in tokens for at in range(1, len(token)))
    merges = [pair for pair in splits if pair[0] in vocabulary and pair[1] in vocabulary]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    layout = {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
    return json.dumps(layout)


def batch_encode(text: Path, tokenizer_json: Path) -> dict[str, Any]:
    """Reads, splits and encodes. The ids are only counted: they are neither fetched nor stored."""
    library = import_extra("tokenizers", "hf", "The benchmark's peer")
    tokenizer = library.Tokenizer.from_file(str(tokenizer_json))
    encode = tokenizer.compile().encode_batch if hasattr(tokenizer, "compile") else tokenizer.encode_batch_fast
    tokens = sum(sum(map(len, encode(batch, add_special_tokens=False))) for batch in _batches(text))
    return {"tokens": tokens, "version": library.__version__}


def _batches(path: Path) -> Iterator[list[str]]:
    rest = ""
    with path.open(encoding="utf-8", newline="") as file:
        while block := file.read(_BATCH_CHARACTERS):
            *documents, rest = (rest + block).split(f"\n{SEPARATOR}\n")
            yield documents
    yield [rest]
