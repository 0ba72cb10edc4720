"""Generated text with the statistics that matter to a tokenizer: Zipf's law over a million words, and documents."""

from pathlib import Path

import numpy as np

SEPARATOR = "<|endoftext|>"

_WORDS = 1 << 20
_DRAWS = 1 << 26
_WORDS_AT_ONCE = 1 << 18
_ONSETS = ["", "", "", *"tsnrdlmcbpfghwvk", "th", "st", "ch", "pr", "tr", "sh", "gr", "bl"]
_VOWELS = [*"eeeeaaaiiooou", "ea", "ou", "io"] * 6 + ["é", "ü"]
_CODAS = [*[""] * 10, *"nnrrsstldm", "ng", "nt"]
_ENDINGS = {" ": 0.868, ", ": 0.06, ". ": 0.05, ".\n": 0.015, "-": 0.005, f".\n{SEPARATOR}\n": 0.002}


def write_text(path: Path, size: int, seed: int = 0) -> None:
    """About `size` bytes, in documents of 500 words on average. A smaller file is the start of a larger one."""
    random = np.random.default_rng(seed)
    words = _vocabulary(random)
    # Zipf-Mandelbrot. As in English, the commonest word is about 5% of the text, and rare ones keep coming.
    cumulative = np.cumsum((np.arange(_WORDS) + 3.0) ** -1.15)
    endings = np.array(list(_ENDINGS), object)
    # A table of draws in their right proportions, as a search for each word would take longer than the benchmark.
    ranks = np.searchsorted(cumulative, np.linspace(0, cumulative[-1], _DRAWS, endpoint=False)).astype(np.int32)
    with path.open("wb") as file:
        while file.tell() < size:
            parts = np.empty((_WORDS_AT_ONCE, 2), object)
            parts[:, 0] = words[ranks[random.integers(0, _DRAWS, _WORDS_AT_ONCE)]]
            parts[:, 1] = random.choice(endings, _WORDS_AT_ONCE, p=list(_ENDINGS.values()))
            text = "".join(parts.ravel().tolist()).encode()
            file.write(text[: text.find(b" ", size - file.tell()) + 1 or None])


def _vocabulary(random: np.random.Generator) -> np.ndarray:
    """Rarer words are longer, and some are names or numbers."""
    lengths = 1 + (np.log10(np.arange(_WORDS) + 1) * random.uniform(0.15, 0.55, _WORDS)).astype(int)
    letters = [random.choice(np.array(part, object), (_WORDS, 4)) for part in (_ONSETS, _VOWELS, _CODAS)]
    syllables = (letters[0] + letters[1] + letters[2]).tolist()
    words = ["".join(row[:length]) for row, length in zip(syllables, lengths.tolist(), strict=True)]
    words[7::8] = [word.capitalize() for word in words[7::8]]
    words[150::100] = map(str, random.integers(0, 10_000, len(words[150::100])))
    return np.array(words, object)
