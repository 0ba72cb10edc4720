"""A model's defaults for sampling, as transformers, llama.cpp and Ollama name them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bitnet_jax.errors import InputError


class Option(NamedTuple):
    gguf: str
    ollama: str
    lowest: float
    highest: float
    neutral: float


OPTIONS = {
    "temperature": Option("general.sampling.temp", "temperature", 0, math.inf, 1.0),
    "top_k": Option("general.sampling.top_k", "top_k", -1, math.inf, 0),
    "top_p": Option("general.sampling.top_p", "top_p", 1e-9, 1, 1.0),
    "min_p": Option("general.sampling.min_p", "min_p", 0, 1, 0.0),
    "repetition_penalty": Option("general.sampling.penalty_repeat", "repeat_penalty", 0.01, 100, 1.0),
}
"""By our name, which is transformers' too."""


def from_generation_config(content: Mapping[str, Any], origin: str) -> dict[str, float]:
    greedy = {"temperature": 0} if content.get("do_sample") is False else {}
    return _checked({name: content.get(name) for name in OPTIONS} | greedy, origin)


def to_generation_config(sampling: Mapping[str, float]) -> dict[str, Any]:
    """transformers refuses sampling options beside greedy decoding, and has a top-k of 50 unless told otherwise."""
    penalty = {name: value for name, value in sampling.items() if name == "repetition_penalty"}
    if sampling.get("temperature") == 0:
        return {"do_sample": False, **penalty}
    return penalty if sampling == penalty else {"do_sample": True, "top_k": 0, **sampling}


def from_gguf(metadata: Mapping[str, Any], origin: str) -> dict[str, float]:
    values = {name: metadata.get(option.gguf) for name, option in OPTIONS.items()}
    # The shortest decimal that gives the same float32.
    return _checked(
        {name: float(str(np.float32(x))) if isinstance(x, float) else x for name, x in values.items()}, origin
    )


def to_gguf(sampling: Mapping[str, float]) -> dict[str, Any]:
    return {OPTIONS[name].gguf: np.int32(value) if name == "top_k" else value for name, value in sampling.items()}


def _checked(values: Mapping[str, Any], origin: str) -> dict[str, float]:
    found = {name: value for name, value in values.items() if value is not None}
    for name, value in found.items():
        if not (type(value) in (int, float) and OPTIONS[name].lowest <= value <= OPTIONS[name].highest):
            raise InputError(f"{origin} has an invalid default for {name}: {value!r}. Correct it.")
    top_k = min(int(found.pop("top_k", 0)), 2**31 - 1)
    return {name: float(value) for name, value in found.items()} | ({"top_k": top_k} if top_k > 0 else {})
