"""One contestant of the decoding benchmark. For each line of input it runs once, and prints its speeds."""

import dataclasses
import itertools
import json
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from bitnet_jax.system.host import peak_resident_bytes

# Takes prompts, and yields each time that it has given all of them their likeliest next token.
Write = Callable[[list[list[int]]], Iterator[Any]]


def ours(path: str, kind: str, scale_group: int, new_tokens: int) -> Write:
    import jax
    import numpy as np

    from bitnet_jax import load
    from bitnet_jax.config.checks import check_model
    from bitnet_jax.formats.opening import open_model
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

    def write(prompts: list[list[int]]) -> Iterator[Any]:
        tokens = model.write(prompts, (), new_tokens + 1, 0.0, stop_at_eos=False, batch_size=len(prompts))
        return itertools.islice(tokens, len(prompts) - 1, None, len(prompts))

    return write


def llama_cpp(path: str, threads: int, flash_attention: bool, on_gpu: bool, rows: int, longest: int) -> Write:
    """Through the C interface, as the Python class reads one sequence at a time."""
    import llama_cpp as c
    import numpy as np

    loaded = c.Llama(path, n_ctx=32, n_gpu_layers=-1 if on_gpu else 0, verbose=False)
    settings = c.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max, settings.n_batch = rows * 256 * (longest // 256 + 1), rows, rows * longest
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = int(flash_attention)
    context, batch = c.llama_init_from_model(loaded.model, settings), c.llama_batch_init(rows * longest, 0, 1)

    def write(tokens: list[list[int]]) -> Iterator[Any]:
        c.llama_memory_clear(c.llama_get_memory(context), False)
        start = 0
        while True:
            count = len(tokens[0])
            batch.n_tokens = rows * count
            for place, (row, at) in enumerate(itertools.product(range(rows), range(count))):
                batch.token[place], batch.pos[place], batch.logits[place] = tokens[row][at], start + at, at == count - 1
                batch.n_seq_id[place], batch.seq_id[place][0] = 1, row
            if c.llama_decode(context, batch):
                sys.exit("llama.cpp failed to read a batch.")
            logits = (c.llama_get_logits_ith(context, (row + 1) * count - 1) for row in range(rows))
            tokens = [[int(np.ctypeslib.as_array(each, (loaded.n_vocab(),)).argmax())] for each in logits]
            start += count
            yield tokens

    return write


def serve(write: Write, rows: int, prompt_tokens: int, new_tokens: int) -> None:
    for line in sys.stdin:
        rng, start = random.Random(line), time.perf_counter()
        tokens = write([rng.choices(range(300, 30_000), k=prompt_tokens) for _ in range(rows)])
        next(tokens)
        prompted = time.perf_counter()
        for _ in range(new_tokens):
            next(tokens)
        speeds = {
            "prompt": rows * prompt_tokens / (prompted - start),
            "decoding": rows * new_tokens / (time.perf_counter() - prompted),
        }
        print(json.dumps({**speeds, "peak_bytes": peak_resident_bytes()}), flush=True)


if __name__ == "__main__":
    kind, path = sys.argv[1:3]
    threads, new_tokens, scale_group, rows, prompt_tokens = map(int, sys.argv[3:])
    if kind.startswith("llama.cpp"):
        on_gpu = os.environ["JAX_PLATFORMS"] != "cpu"
        write = llama_cpp(path, threads, "flash" in kind, on_gpu, rows, prompt_tokens + new_tokens + 1)
    else:
        write = ours(path, kind, scale_group, new_tokens)
    serve(write, rows, prompt_tokens, new_tokens)
