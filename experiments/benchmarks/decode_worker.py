"""One contestant of the decoding benchmark. For each line of input it runs once, and prints its speeds."""

import dataclasses
import json
import random
import sys
import time
from collections.abc import Callable
from typing import Any

from bitnet_jax.system.host_memory import peak_resident_bytes

PROMPT_TOKENS, NEW_TOKENS = 128, 32

# Takes all the tokens so far, reads those that are new, and returns the likeliest next one.
Predict = Callable[[list[int]], int]


def ours(path: str, as_floats: bool) -> Predict:
    import jax

    from bitnet_jax import load
    from bitnet_jax.formats import open_model
    from bitnet_jax.inference.loading import pack_model
    from bitnet_jax.weights.stored import Projection

    if as_floats:
        stored = open_model(path)

        def dequantized(layer: int, name: str) -> Projection:
            ternary: Any = stored.projection(layer, name).ternary
            return Projection(ternary.codes * ternary.scale, None)

        config = dataclasses.replace(stored.config, weights="float")
        model = pack_model(
            dataclasses.replace(stored, config=config, projection=dequantized), jax.devices()[0], "float32"
        )
    else:
        model = load(path)
    reader = model.reader(1, PROMPT_TOKENS + NEW_TOKENS)
    return lambda tokens: int(reader.next_logits([tokens])[0].argmax())


def llama_cpp(path: str, threads: int, flash_attention: bool) -> Predict:
    import llama_cpp
    import numpy as np

    model = llama_cpp.Llama(
        path, n_ctx=512, n_threads=threads, n_threads_batch=threads, flash_attn=flash_attention, verbose=False
    )

    def predict(tokens: list[int]) -> int:
        if len(tokens) == PROMPT_TOKENS:
            model.reset()
        model.eval(tokens[model.n_tokens :])
        return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),)).argmax())

    return predict


def serve(predict: Predict) -> None:
    for line in sys.stdin:
        tokens = random.Random(line).choices(range(300, 30_000), k=PROMPT_TOKENS)
        start = time.perf_counter()
        tokens.append(predict(tokens))
        prompted = time.perf_counter()
        for _ in range(NEW_TOKENS):
            tokens.append(predict(tokens))
        speeds = {
            "prompt": PROMPT_TOKENS / (prompted - start),
            "decoding": NEW_TOKENS / (time.perf_counter() - prompted),
        }
        print(json.dumps({**speeds, "peak_bytes": peak_resident_bytes()}), flush=True)


if __name__ == "__main__":
    kind, path, threads = sys.argv[1:]
    is_peer = kind.startswith("llama.cpp")
    serve(llama_cpp(path, int(threads), "flash" in kind) if is_peer else ours(path, kind == "float32"))
