"""Writes stored-2.tar.xz and results-2.npz from a checkout of commit 3888c20 with built kernels:

    python tests/released/record.py CHECKOUT

The records stand for what users have. When a test of them fails, mend the code. For a later release, record a third
pair. The first pair is of commit 54ade07, and the version of this file in commit 3888c20 wrote it.
"""

import contextlib
import hashlib
import importlib
import io
import json
import logging
import os
import random
import shutil
import signal
import socket
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent

COMMON = """run: {sample_tokens: 0}
train: {steps: 12, batch_size: 4, log_every: 1, precision: float32}
eval: {every: 4}
checkpoint: {keep: 1}
mesh: {data: 1}
data.cache_dir: cache
"""
SHAPE = "tokenizer.kind: byte\ndata.train: text/a.txt\nmodel: {width: 16, layers: 2, heads: 2, ffn: 32, context: 48, "
PAIRS = "data.train: text/pairs.jsonl\ntrain.objective: dpo\n"
CONFIGS = {
    "base": SHAPE + "quantizer: trust_mask}\noptimizer: {name: normuon, lr: 0.02}\ncheckpoint.keep_steps: 4\n",
    "floats": SHAPE + "weights: float, sub_norms: false, qk_norm: true, head_dim: 16, kv_heads: 1}\n",
    "taught": SHAPE
    + "quantizer: learned_scale, scale_group: 16, float_layers: 0}\ndistill.teacher: floats\ntrain.ramp_steps: 9\n",
    "chat": "model.init_from: base\ntokenizer.chat_template: chatml\ndata.train: text/chats.jsonl\n",
    "branch": "run.branch_from: base@4\noptimizer.lr: 0.01\ndata.train: text/a.txt\n",
    "dpo": PAIRS + "model.init_from: base\noptimizer.lr: 1e-3\ndpo.beta: 0.2\n",
    "dpo-lora": PAIRS + "model.init_from: floats\nlora.rank: 2\nstreaming: {tier: disk, folders: [store]}\n",
    "grpo": "model.init_from: base\ndata.train: text/prompts.jsonl\ntrain.objective: grpo\n"
    + "grpo: {reward: exact_answer, samples: 2, max_new_tokens: 2, kl: 0.1}\n",
    "lora": "model.init_from: base\nlora.rank: 2\ndata.train: text/chats.jsonl\ntokenizer.chat_template: plain\n",
}


def write_inputs():
    rng, words = random.Random(0), ["the cat", "my café", "sees", "likes", "7 stones"]
    files = {f"configs/{name}.yaml": COMMON + text for name, text in CONFIGS.items()}
    files["text/a.txt"] = "".join(" ".join(rng.choices(words, k=4)) + "\n" for _ in range(150))
    sums = [(f"{a}+{b}", str(a + b)) for a in range(6) for b in range(7)]
    turns = [[{"role": "user", "content": asked}, {"role": "assistant", "content": total}] for asked, total in sums]
    for name, records in {
        "chats": [{"messages": messages} for messages in turns],
        "pairs": [{"prompt": asked, "chosen": f" {total}", "rejected": " no"} for asked, total in sums],
        "prompts": [{"prompt": asked, "answer": total} for asked, total in sums],
    }.items():
        files[f"text/{name}.jsonl"] = "".join(json.dumps(record) + "\n" for record in records)
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def write_stored(bitnet_jax, programs):
    def interrupt(row):
        if row["step"] == 5 and name in programs.LATER_RUNS:
            os.kill(os.getpid(), signal.SIGINT)

    class StopAfterOneBlock(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("Block 1/"):
                raise KeyboardInterrupt

    for name in CONFIGS:
        with contextlib.suppress(KeyboardInterrupt):
            bitnet_jax.train(bitnet_jax.load_config(f"configs/{name}.yaml", [f"run.dir={name}"]), interrupt)
        make_paths_relative()  # Before the runs that record this one's checksums.
    for model, format in (("chat", "hf"), ("chat", "gguf"), ("floats", "hf-latent"), ("lora", "peft")):
        bitnet_jax.export(model, format, f"exports/{format}")
    logging.getLogger("bitnet_jax.conversion.layerwise").addHandler(stopper := StopAfterOneBlock())
    with contextlib.suppress(KeyboardInterrupt):
        programs.converted()
    logging.getLogger("bitnet_jax.conversion.layerwise").removeHandler(stopper)
    bitnet_jax.ablate(programs.LATER_ABLATION, ["seeds=[0]"])
    for unneeded in [*Path().rglob("report.html"), *Path("ablation").glob("results.*")]:
        unneeded.unlink()


def make_paths_relative():
    """Takes the working directory's path out of every file, and renews the checksums of the files that changed."""
    files = list(filter(Path.is_file, Path().rglob("*")))
    swaps = {f"{Path.cwd()}/".encode(): b""}
    while swaps:
        old, new = swaps.popitem()
        for path in files:
            if old in (before := path.read_bytes()):
                path.write_bytes(after := before.replace(old, new))
                swaps[hashlib.sha256(before).hexdigest().encode()] = hashlib.sha256(after).hexdigest().encode()
    for path in Path().glob("**/checkpoints/*/manifest.json"):  # Orbax writes the path into commit_success.txt.
        manifest = json.loads(path.read_text())
        for name, entry in manifest["files"].items():
            content = (path.parent / name).read_bytes()
            entry.update(bytes=len(content), crc32=zlib.crc32(content))
        covered = {key: value for key, value in manifest.items() if key != "crc32"}
        manifest["crc32"] = zlib.crc32(json.dumps(covered, sort_keys=True).encode())
        path.write_text(json.dumps(manifest, indent=1))
    for path in Path().rglob("run.json"):
        record = json.loads(path.read_text())
        covered = {key: value for key, value in record.items() if key not in ("crc32", "format_version")}
        path.write_text(json.dumps(record | {"crc32": zlib.crc32(json.dumps(covered, sort_keys=True).encode())}))


def archive(private_words):
    with tarfile.open(HERE / "stored-2.tar.xz", "w:xz") as packed:
        for path in sorted(filter(Path.is_file, Path().rglob("*"))):
            content, entry = path.read_bytes(), tarfile.TarInfo(str(path))
            assert not [word for word in private_words if word.encode() in content], f"{path} names this machine"
            entry.size = len(content)
            packed.addfile(entry, io.BytesIO(content))


def record_results(programs, scratch):
    calls = [(programs.outputs_of, name) for name in programs.LATER_MODELS]
    calls += [(programs.resumed, name) for name in programs.LATER_RUNS]
    calls += [(programs.converted,), (programs.later_ablation,)]
    arrays = {}
    for program, *arguments in calls:
        shutil.unpack_archive(HERE / "stored-2.tar.xz", folder := tempfile.mkdtemp(dir=scratch), filter="data")
        with contextlib.chdir(folder):
            for key, value in program(*arguments).items():
                arrays[":".join([program.__name__, *arguments, key])] = np.asarray(value)
    np.savez_compressed(HERE / "results-2.npz", **arrays)


def main(checkout):
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        sys.path.insert(0, str(checkout))
        os.environ.update(PYTHONPATH=str(checkout), JAX_PLATFORMS="cpu", BITNET_JAX_CACHE=str(scratch / "cache"))
        programs = importlib.import_module("programs")
        assert Path(programs.bitnet_jax.__file__).is_relative_to(checkout)
        (folder := scratch / "stored").mkdir()
        with contextlib.chdir(folder):
            write_inputs()
            write_stored(programs.bitnet_jax, programs)
            make_paths_relative()
            archive([str(scratch), str(checkout), str(Path.home()), sys.prefix, f'"{socket.gethostname()}'])
        record_results(programs, scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
