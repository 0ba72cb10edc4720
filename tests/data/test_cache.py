import hashlib
import logging
import os
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorstore

from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.data import preparation, streams
from bitnet_jax.data.preparation import encode_files
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from bitnet_jax.errors import InputError, StorageError

BUILD = """
import os, signal, sys
from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.data import encoding
from bitnet_jax.data.preparation import prepare
encoding.BLOCK_BYTES = encoding.SAVE_EVERY_TOKENS = 300_000
record = encoding.write_record
def record_and_die(path, state):
    record(path, state)
    if state["tokens"]:
        os.kill(os.getpid(), signal.SIGKILL)
if sys.argv[3] == "die":
    encoding.write_record = record_and_die
data = DataConfig(train=(sys.argv[1],), validation_fraction=0.0, cache_dir=sys.argv[2])
print(prepare(data, TokenizerConfig("byte")).fingerprint["tokens_sha256"])
"""


def start_build(path, fate):
    command = [sys.executable, "-c", BUILD, str(path), str(path.parent / ".cache"), fate]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def byte_ids_sha256(path):
    return hashlib.sha256(np.array([256, *path.read_bytes()], "<u4")).hexdigest()


@pytest.mark.core
def test_the_summary_and_the_stored_array(prepare, write):
    path = write("a.txt", "héllo " * 100_000)
    corpus = prepare(path)
    summary = corpus.summary()
    assert (summary["documents"], summary["train_tokens"], summary["bytes_per_token"]) == (1, 700_001, 1)
    assert summary["tokens_sha256"] == byte_ids_sha256(path)
    stored = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{corpus.train['all'].folder}/"}).result()
    np.testing.assert_array_equal(stored.read().result(), [256, *path.read_bytes()])


def test_the_same_content_is_built_once(prepare, write, monkeypatch):
    first = prepare(write("a.txt", "some text"))
    monkeypatch.setattr(preparation, "build", None)
    assert prepare(write("moved/b.txt", "some text")).folder == first.folder


@pytest.mark.parametrize("always_hashed", [0, 1 << 20])
def test_an_edit_that_keeps_size_and_date_is_seen(always_hashed, read, write, monkeypatch):
    monkeypatch.setattr("bitnet_jax.data.plan.ALWAYS_HASHED_BYTES", always_hashed)
    path = write("a.txt", "first")
    status = path.stat()
    assert read(path) == ["first"]
    path.write_text("other")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read(path) == ["other"]


def test_options_and_tokenizers_have_their_own_entries(prepare, write):
    path = write("a.txt", "one|two\r\n" * 50)
    variants = [{}, {"separator": "|"}, {"keep_line_ends": True}, {"max_tokens": 20}, {"validation_fraction": 0.5}]
    variants += [{"tokenizer": TokenizerConfig(*settings)} for settings in (("char",), ("bpe", 268), ("bpe", 270))]
    assert len({prepare(path, **variant).fingerprint["tokens_sha256"] for variant in variants}) == len(variants)


def test_a_killed_build_resumes(prepare, write, prose, caplog):
    path = write("a.txt", "\n".join(prose(5000)))
    with start_build(path, "die") as build:
        assert build.wait() == -signal.SIGKILL
    with caplog.at_level(logging.INFO, "bitnet_jax"):
        corpus = prepare(path)
    assert "Resuming the token cache" in caplog.text
    assert corpus.fingerprint["tokens_sha256"] == byte_ids_sha256(path)
    np.testing.assert_array_equal(corpus.train["all"].read(1), list(path.read_bytes()))


def test_text_that_a_power_cut_damaged_is_read_again(prepare, write, prose, tmp_path):
    path = write("a.txt", "\n".join(prose(5000)))
    with start_build(path, "die") as build:
        build.wait()
    with next(tmp_path.glob(".cache/*/*/building/text-train-0/text")).open("r+b") as spool:
        spool.seek(-4096, os.SEEK_END)
        spool.write(bytes(4096))
    assert prepare(path).fingerprint["tokens_sha256"] == byte_ids_sha256(path)


def test_builds_that_start_together_agree(prepare, write, prose):
    path = write("a.txt", "\n".join(prose(5000)))
    builds = [start_build(path, "live") for _ in range(3)]
    assert {build.communicate()[0].strip() for build in builds} == {byte_ids_sha256(path)}
    np.testing.assert_array_equal(prepare(path).train["all"].read(1), list(path.read_bytes()))


def test_a_damaged_cache_is_built_again(prepare, read, write):
    path = write("a.txt", "some text")
    (prepare(path).train["all"].folder / "c" / "0").write_bytes(b"cut")
    assert read(path) == ["some text"]


def test_ids_that_a_power_cut_damaged_are_encoded_again(prepare, write, prose, tmp_path):
    path = write("a.txt", "\n".join(prose(5000)))
    with start_build(path, "die") as build:
        build.wait()
    overwrite(next(tmp_path.glob(".cache/*/*/building/ids-*/train-0/c/0")), 8192, bytes(4096))
    assert prepare(path).fingerprint["tokens_sha256"] == byte_ids_sha256(path)


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
def test_a_large_cache_is_checked_as_it_is_read_and_then_built_again(prepare, write, monkeypatch, filler):
    monkeypatch.setattr(streams, "CHECKED_AT_ONCE_TOKENS", 0)
    path = write("a.txt", "some text " * 120_000)
    overwrite(prepare(path).train["all"].folder / "c/0", 40_000, filler * 4096)
    stream = prepare(path).train["all"]
    assert stream.read(1, 5).tolist() == [*b"some"]  # So the start didn't read it all.
    with pytest.raises(StorageError, match=r"damaged.*Run again to rebuild it"):
        stream.read(20_000, 20_010)
    np.testing.assert_array_equal(prepare(path).train["all"].read(1), list(path.read_bytes()))


def test_any_window_is_read_and_checked(prepare, write):
    rng = random.Random(0)
    content = bytes(rng.choices(b"abcdefg", k=streams.CHUNK_TOKENS + 5000))
    stream, ids = prepare(write("a.txt", content)).train["all"], [256, *content]
    for _ in range(200):
        start = rng.choice([0, 4096, streams.CHUNK_TOKENS, len(ids)]) + rng.randrange(-9, 9)
        start, size = max(start, 0), rng.choice([0, 1, 10, 4096, 9000])
        assert stream.read(start, start + size).tolist() == ids[start : start + size]


def test_a_build_that_can_t_fit_is_refused_before_it_reads_much(prepare, write, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 5_000_000))
    monkeypatch.setattr("bitnet_jax.data.building._SAMPLE_BYTES", 1000)
    with pytest.raises(StorageError, match=r"needs about 11\.4 MiB.*data\.cache_dir"):
        prepare(write("a.txt", "some text " * 400_000))
    assert sum(path.stat().st_size for path in tmp_path.glob(".cache/**/text")) < 1_000_000
    # A file of that size fits if little of it is text, or only its start is wanted.
    assert prepare(write("b.jsonl", ('{"text": "ab", "more": "%s"}\n' % ("x" * 1000)) * 8000)).train_tokens == 24_000
    assert prepare(tmp_path / "a.txt", max_tokens=1000).train_tokens == 1000


def test_an_unusable_cache_folder(prepare, write):
    path = write("a.txt", "some text")
    with pytest.raises(InputError, match=r"data\.cache_dir"):
        prepare(path, cache_dir=str(path))


def test_max_tokens_gives_a_prefix_and_stops_reading(prepare, write):
    text = "antidisestablishmentarianism " * 100_000  # more bytes to a token than is read at first
    paths = write("a.txt", text), write("b.jsonl", "never read")
    corpus = prepare(*paths, max_tokens=50_000, tokenizer=TokenizerConfig(vocab_size=400))
    np.testing.assert_array_equal(corpus.train["all"].read(1), corpus.tokenizer.encode(text)[:49_999])


def test_files_to_evaluate_take_the_training_options_that_suit_them(write):
    stream = encode_files([str(write("a.txt", "ab"))], DataConfig(text_key="body", max_tokens=1), ByteTokenizer())
    assert stream.read().tolist() == [256, *b"ab"]
