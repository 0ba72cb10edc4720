"""One contestant of the decoding benchmark. For each line of input it runs once, and prints its speeds."""

import dataclasses
import json
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from bitnet_jax.system.host_memory import peak_resident_bytes

PROMPT_TOKENS = 128

# Takes a prompt, and yields the likeliest next token, again and again.
Write = Callable[[list[int]], Iterator[Any]]


def ours(path: str, kind: str, scale_group: int) -> Write:
    import jax
    import numpy as np

    from bitnet_jax import load
    from bitnet_jax.config.schema import check_model
    from bitnet_jax.formats import open_model
    from bitnet_jax.inference.loading import pack_model
    from bitnet_jax.weights.latent import effective_weights, from_codes
    from bitnet_jax.weights.stored import Projection

    if kind == "grouped":
        stored = open_model(path)

        def grouped(layer: int, name: str) -> Projection:
            ternary: Any = stored.projection(layer, name).ternary
            inputs, outputs = ternary.codes.shape
            return from_codes(ternary.codes, np.tile(ternary.scale, (inputs // scale_group, outputs)))

        check_model(config := dataclasses.replace(stored.config, scale_group=scale_group))
        model = pack_model(dataclasses.replace(stored, config=config, projection=grouped), jax.devices()[0])
    elif kind == "float32":
        stored = open_model(path)

        def dequantized(layer: int, name: str) -> Projection:
            return Projection(effective_weights(stored.projection(layer, name)), None)

        config = dataclasses.replace(stored.config, weights="float")
        model = pack_model(
            dataclasses.replace(stored, config=config, projection=dequantized), jax.devices()[0], "float32"
        )
    else:
        model = load(path)
    return lambda prompt: model._write([prompt], 512 - PROMPT_TOKENS - 1, 0.0, stop_at_eos=False)


def llama_cpp(path: str, threads: int, flash_attention: bool, on_gpu: bool) -> Write:
    import llama_cpp
    import numpy as np

    model = llama_cpp.Llama(
        path,
        n_ctx=512,
        n_threads=threads,
        n_threads_batch=threads,
        n_gpu_layers=-1 if on_gpu else 0,
        flash_attn=flash_attention,
        verbose=False,
    )

    def write(tokens: list[int]) -> Iterator[int]:
        model.reset()
        while True:
            model.eval(tokens)
            tokens = [
                int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),)).argmax())
            ]
            yield tokens[0]

    return write


def serve(write: Write, new_tokens: int) -> None:
    for line in sys.stdin:
        start = time.perf_counter()
        tokens = write(random.Random(line).choices(range(300, 30_000), k=PROMPT_TOKENS))
        next(tokens)
        prompted = time.perf_counter()
        for _ in range(new_tokens):
            next(tokens)
        speeds = {
            "prompt": PROMPT_TOKENS / (prompted - start),
            "decoding": new_tokens / (time.perf_counter() - prompted),
        }
        print(json.dumps({**speeds, "peak_bytes": peak_resident_bytes()}), flush=True)


if __name__ == "__main__":
    kind, path, threads, new_tokens, scale_group = sys.argv[1:]
    is_peer = kind.startswith("llama.cpp")
    serve(
        llama_cpp(path, int(threads), "flash" in kind, os.environ["JAX_PLATFORMS"] != "cpu")
        if is_peer
        else ours(path, kind, int(scale_group)),
        int(new_tokens),
    )
