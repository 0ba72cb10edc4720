"""Writes the records in this folder from a checkout of release 0.1.0 (commit 54ade07) with built kernels:

    python -m tests.released.record CHECKOUT

The records stand for what users have. When a test of them fails, mend the code; record again only to add a case.
"""

import contextlib
import hashlib
import importlib
import io
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent

COMMON = """run: {sample_tokens: 0}
train: {steps: 16, batch_size: 4, log_every: 1, precision: float32}
eval: {every: 6}
checkpoint: {keep: 1}
mesh: {data: 1}
"""
PROMPTS = r'{train: text/questions.jsonl, prompt_key: "Q: {question}\nA:", text_key: " {answer}", cache_dir: cache}'
CONFIGS = {
    "muon": """model: {width: 16, layers: 2, heads: 2, kv_heads: 1, ffn: 32, context: 16, dropout: 0.2}
tokenizer: {vocab_size: 280}
optimizer: {name: muon, lr: 0.02, adamw_lr: 0.04, schedule: linear}
data:
  train: [{path: text/a.txt, weight: 5}, {path: text/b.txt, weight: 3}, {path: text/c.txt, weight: 2}]
  cache_dir: cache
""",
    "adamw": f"""model: {{width: 16, layers: 2, heads: 2, ffn: 32, context: 16, tie_head: false, activation: relu2}}
tokenizer: {{kind: char}}
optimizer: {{name: adamw, lr: 0.02}}
data: {PROMPTS}
""",
    "lora": f"""model: {{init_from: muon}}
lora: {{rank: 2, alpha: 6, targets: [query, value, down]}}
streaming: {{tier: disk, folders: [store]}}
optimizer: {{lr: 0.05}}
data: {PROMPTS}
""",
}


def write_inputs():
    rng = random.Random(0)
    words = {
        "a": ["the cat", "my café", "sees", "likes", "7 stones"],
        "b": ["WIND", "RAIN", "OVER", "HILLS", "AND", "SEA"],
        "c": ["x = 1;", "y += x;", "if (y)", "{ z(); }"],
    }
    files = {f"configs/{name}.yaml": COMMON + text for name, text in CONFIGS.items()}
    for (name, choices), lines in zip(words.items(), (60, 45, 25), strict=True):
        files[f"text/{name}.txt"] = "".join(" ".join(rng.choices(choices, k=4)) + "\n" for _ in range(lines))
    sums = [(rng.randrange(50), rng.randrange(50)) for _ in range(60)]
    records = [{"question": f"{a}+{b}?", "answer": f"it is {a + b}"} for a, b in sums]
    files["text/questions.jsonl"] = "".join(json.dumps(record) + "\n" for record in records)
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def write_stored(programs):
    import bitnet_jax

    def interrupt(row):
        if row["step"] == 7:
            os.kill(os.getpid(), signal.SIGINT)

    for name in CONFIGS:
        with contextlib.suppress(KeyboardInterrupt):
            bitnet_jax.train(bitnet_jax.load_config(f"configs/{name}.yaml", [f"run.dir={name}"]), interrupt)
        make_paths_relative()  # Before LoRA's run, which records its base's checksums.
    for model, format in (("muon", "hf"), ("muon", "hf-latent"), ("lora", "peft")):
        bitnet_jax.export(model, format, f"exports/{format}")
    bitnet_jax.export("muon", "gguf", "exports/q4.gguf")
    wide = "random:width=32,layers=1,heads=2,ffn=256,context=16"  # GGUF's ternary types need rows of 256.
    bitnet_jax.export(wide, "gguf", "exports/tq2.gguf")
    bitnet_jax.export(wide, "gguf", "exports/tq1.gguf", ternary_type="TQ1_0", embedding_type="Q8_0")
    bitnet_jax.ablate(programs.ABLATION)
    subprocess.run([sys.executable, "-m", "experiments.probe", *programs.PROBE.split()], check=True)
    for unneeded in [*Path().rglob("report.html"), *Path("probe").rglob("log.txt")]:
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


def archive(private_words):
    with tarfile.open(HERE / "stored.tar.xz", "w:xz") as packed:
        for path in sorted(filter(Path.is_file, Path().rglob("*"))):
            content, entry = path.read_bytes(), tarfile.TarInfo(str(path))
            assert not [word for word in private_words if word.encode() in content], f"{path} names this machine"
            entry.size = len(content)
            packed.addfile(entry, io.BytesIO(content))


def record_interface(checkout):
    interface = importlib.import_module("tests.released.interface")
    files = [path for path in sorted(checkout.glob("bitnet_jax/**/__init__.py")) if "__all__" in path.read_text()]
    packages = [".".join(path.parent.relative_to(checkout).parts) for path in files]
    sections = {package: interface.describe_package(package) for package in packages}
    sections |= {f"python -m {module}": interface.describe_command(module) for module in interface.COMMANDS}
    sections["config"] = interface.describe_config()
    lines = [json.dumps([section, *entry]) for section, entries in sections.items() for entry in entries.items()]
    (HERE / "interface.jsonl").write_text("\n".join(lines) + "\n")


def record_results(programs, scratch):
    calls = [(programs.training_order, name) for name in programs.ORDERS]
    calls += [(programs.outputs_of, name) for name in programs.MODELS]
    calls += [(programs.resumed, name) for name in programs.RUNS]
    calls += [(programs.lora_passes, tier) for tier in ("resident", "disk")]
    plain = "evaluation_order quantizers initial_weights modules stored_tensors ablation_table"
    calls += [(getattr(programs, name),) for name in plain.split()]
    arrays = {}
    for program, *arguments in calls:
        shutil.unpack_archive(HERE / "stored.tar.xz", folder := tempfile.mkdtemp(dir=scratch), filter="data")
        with contextlib.chdir(folder):
            for key, value in program(*arguments).items():
                arrays[":".join([program.__name__, *arguments, key])] = np.asarray(value)
    np.savez_compressed(HERE / "results.npz", **arrays)


def main(checkout):
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        sys.path.insert(0, str(checkout))
        os.environ.update(PYTHONPATH=str(checkout), JAX_PLATFORMS="cpu", BITNET_JAX_CACHE=str(scratch / "cache"))
        programs = importlib.import_module("tests.released.programs")
        assert Path(programs.bitnet_jax.__file__).is_relative_to(checkout)
        record_interface(checkout)
        (folder := scratch / "stored").mkdir()
        with contextlib.chdir(folder):
            write_inputs()
            write_stored(programs)
            make_paths_relative()
            archive([str(scratch), str(checkout), str(Path.home()), sys.prefix, f'"{socket.gethostname()}'])
        record_results(programs, scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
