"""One contestant of the decoding benchmark. For each line of input it runs once, and prints its speeds."""

import dataclasses
import itertools
import json
import os
import random
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bitnet_jax.system.host import peak_resident_bytes

# Takes prompts, and yields each time that it has given all of them their next token.
Write = Callable[[list[list[int]]], Iterator[Any]]
SAMPLING = {"top-p": {"temperature": 1.0, "top_p": 0.9}, "top-k": {"temperature": 1.0, "top_k": 40}}


def ours(path: str, kind: str, scale_group: int, new_tokens: int) -> tuple[Write, int]:
    """Also gives the bytes of the loaded weights, which may be packed more tightly than the file's."""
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
    # The file's tokenizer is smaller than its head, and would spare the sampler most of the logits.
    model = dataclasses.replace(model, decoder=dataclasses.replace(model.decoder, writable_tokens=model.vocab_size))
    model.tokenizer.token_bytes += [b" "] * (model.vocab_size - model.tokenizer.vocab_size)
    sampling: Any = {"temperature": 0.0} | SAMPLING.get(kind, {})

    def write(prompts: list[list[int]]) -> Iterator[Any]:
        tokens = model.write(prompts, (), new_tokens + 1, stop_at_eos=False, batch_size=len(prompts), **sampling)
        return itertools.islice(tokens, len(prompts) - 1, None, len(prompts))

    return write, sum(leaf.nbytes for leaf in jax.tree.leaves(model.weights))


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


def llama_bench(program: str, path: str, threads: int, flash: bool, rows: int, prompt: int, new: int) -> dict[str, Any]:
    """The best of two runs in one process, as the first touches fresh memory. llama-bench has only one sequence."""

    def output(*words: Any) -> str:
        with tempfile.TemporaryDirectory() as folder:  # It leaves a log where it runs.
            done = subprocess.run(
                [*map(str, words)], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
        return done.stdout if "--help" in words or not done.returncode else sys.exit(done.stdout[-2000:])

    program = str(Path(shutil.which(program) or sys.exit(f"{program} isn't a program.")).absolute())
    common = "-m", Path(path).absolute(), "-t", threads, "-fa", int(flash)
    if rows > 1:
        sizes = "-c", 2 * rows * (prompt + new), "-npp", prompt, "-ntg", new, "-npl", f"{rows},{rows}"
        lines = output(Path(program).with_name("llama-batched-bench"), *common, *sizes).splitlines()
        table = [line.split("|") for line in lines if re.match(r"\| +\d", line)]
        reading, decoding = (max(float(cells[column]) for cells in table) for column in (6, 8))
    else:
        # ik_llama.cpp's -gp and llama.cpp's -d both time decoding after a prompt.
        if "-gp <" in output(program, "--help"):
            runs: Any = [("-p", prompt, "-n", 0, "-gp", f"{prompt},{new}")]
        else:
            runs = [("-p", prompt, "-n", 0), ("-p", 0, "-n", new, "-d", prompt)]
        text = "".join(output(program, *common, *sizes, "-r", 2, "-o", "json") for sizes in runs)
        reading, decoding = (max(json.loads(each)) for each in re.findall(r'"samples_ts": (\[.*\])', text))
    return {
        "prompt": reading,
        "decoding": decoding,
        "peak_bytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10,
    }


def timed(write: Write, rows: int, prompt_tokens: int, new_tokens: int, seed: str) -> dict[str, Any]:
    rng, start = random.Random(seed), time.perf_counter()
    tokens = write([rng.choices(range(300, 30_000), k=prompt_tokens) for _ in range(rows)])
    next(tokens)
    prompted = time.perf_counter()
    for _ in range(new_tokens):
        next(tokens)
    return {
        "prompt": rows * prompt_tokens / (prompted - start),
        "decoding": rows * new_tokens / (time.perf_counter() - prompted),
        "peak_bytes": peak_resident_bytes(),
    }


def main(kind: str, path: str, program: str, *numbers: str) -> None:
    threads, new_tokens, scale_group, rows, prompt_tokens = map(int, numbers)
    sizes = rows, prompt_tokens, new_tokens
    if kind.startswith("llama-bench"):
        for line in sys.stdin:
            is_warm_up = line.strip() == "warm-up"  # Each round is a new process.
            print(
                json.dumps({} if is_warm_up else llama_bench(program, path, threads, "flash" in kind, *sizes)),
                flush=True,
            )
        return
    if kind.startswith("llama.cpp"):
        on_gpu = os.environ["JAX_PLATFORMS"] != "cpu"
        write = llama_cpp(path, threads, "flash" in kind, on_gpu, rows, prompt_tokens + new_tokens + 1)
        weight_bytes = Path(path).stat().st_size
    else:
        write, weight_bytes = ours(path, kind, scale_group, new_tokens)
    for line in sys.stdin:
        print(json.dumps(timed(write, *sizes, line) | {"weight_bytes": weight_bytes}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
