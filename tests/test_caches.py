import fcntl
import json
import os
import time
import warnings
from contextlib import closing

import jax
import jax.numpy as jnp
import pytest

from bitnet_jax import cli
from bitnet_jax.data.storage import write_record
from bitnet_jax.system import cache_entries, compile_cache
from bitnet_jax.system.files import InUse, file_lock

OLD_TOKENS, NEW_TOKENS = f"tokens-v1/{'a' * 32}", f"tokens-v1/{'b' * 32}"
DAYS = {NEW_TOKENS: 1, f"xla-{'c' * 12}": 5, f"layers-{'d' * 16}": 20, "tokens-v1/digests": 30, OLD_TOKENS: 40}
FOREIGN = ["notes.txt", "xla-mine/data", "tokens-v1/mine/data", f"xla-{'e' * 12}"]
LINK = f"layers-{'f' * 16}"


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Five entries of 1 MiB. The oldest is as the first release left it, with no record of its use or sources."""
    root = tmp_path / "cache"
    monkeypatch.setenv("BITNET_JAX_CACHE", str(root))
    write_record(root / NEW_TOKENS / "sources.json", {"sources": ["books/", "\x1b[2Jnotes"]})
    for name, days in DAYS.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / "data").write_bytes(bytes(1 << 20))
        mark = root / name if name == OLD_TOKENS else root / name / "in-use"
        mark.touch()
        os.utime(mark, (time.time() - days * 86400,) * 2)
    for file in (*(root / name for name in FOREIGN), tmp_path / "linked/data"):
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (root / LINK).symlink_to(tmp_path / "linked")
    return root


def left(root):
    assert all((root / name).read_text() == "mine" for name in (*FOREIGN, f"{LINK}/data"))
    return [days for name, days in DAYS.items() if (root / name / "data").exists()]


def report(capsys, *arguments):
    assert cli.run(["cache", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_list_gives_size_use_and_purpose_and_changes_nothing(root, capsys):
    listed = report(capsys)
    ours = [entry for entry in listed["entries"] if entry["state"] != "not ours"]
    assert [entry["path"] for entry in ours] == [str(root / name) for name in DAYS]
    assert [entry["kind"] for entry in ours] == ["tokens", "compiled", "layers", "digests", "tokens"]
    assert listed["bytes"] >> 20 == 5 and len(listed["entries"]) == 10
    assert cli.run(["cache"]) == 0
    assert "books/, \ufffd[2Jnotes" in capsys.readouterr().out
    assert report(capsys) == listed


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("--older-than 25d", [1, 5, 20]),
        ("--older-than 36h", [1]),
        ("--max-size 2.5M", [1, 5]),
        ("--max-size 4.5MiB --older-than 2w", [1, 5]),
        ("--max-size 1GB", [1, 5, 20, 30, 40]),
        ("--all", []),
    ],
)
def test_pruning_removes_what_a_dry_run_names(root, capsys, options, kept):
    planned = report(capsys, "prune", *options.split(), "--dry-run")
    assert len(left(root)) == 5
    assert report(capsys, "prune", *options.split()) == planned | {"dry_run": False}
    assert left(root) == kept and planned["removed_bytes"] >> 20 == 5 - len(kept)
    assert not list(root.rglob(".pruned-*"))


def test_what_is_being_built_or_used_stays_even_if_it_was_idle_when_listed(root, capsys):
    entries = cache_entries.list_entries(root)
    building = file_lock(root / OLD_TOKENS / "lock", if_busy="", wait=False, if_unsupported="")
    with building, closing(InUse(root / NEW_TOKENS)), closing(InUse(root / NEW_TOKENS)):
        cache_entries.prune(entries, None, 0, dry_run=False)
        assert cli.run(["cache", "prune", "--max-size", "1M"]) == 0
        assert left(root) == [1, 40] and "above --max-size" in capsys.readouterr().err
    report(capsys, "prune", "--older-than", "1h")
    assert 1 in left(root)
    report(capsys, "prune", "--all")
    assert left(root) == []


def test_nothing_is_pruned_on_a_disk_without_locks(root, capsys, monkeypatch):
    def unsupported(*_):
        raise OSError("No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert {entry["state"] for entry in report(capsys, "prune", "--all")["entries"]} == {"can't be locked", "not ours"}
    assert len(left(root)) == 5


def test_a_user_that_waited_for_a_prune_holds_the_new_entry(root, capsys, monkeypatch):
    def prune_first(descriptor, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        report(capsys, "prune", "--all")
        flock(descriptor, operation)

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", prune_first)
    with closing(InUse(root / NEW_TOKENS)):
        assert [entry["state"] for entry in report(capsys)["entries"] if entry["kind"] == "tokens"] == ["in use"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("prune", "Say what to prune"),
        ("prune --all --older-than 1d", "either --all"),
        ("--all", "bitnet-jax cache prune"),
        ("prune --older-than 30", "a number and its unit, such as 12h"),
        ("prune --max-size=-1G", "a number and its unit, such as 500M"),
        ("prune --all --dir nowhere", "not a local folder"),
    ],
)
def test_an_unclear_request_removes_nothing(root, capsys, arguments, message):
    assert cli.run(["cache", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and len(left(root)) == 5


@pytest.mark.core
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_cut_compile_entry_is_written_again(tmp_path, monkeypatch, own_compile_cache, share):
    def compile_afresh():
        with compile_cache.caching_compiles():
            jax.jit(lambda x: x * 3 + 1).lower(jax.ShapeDtypeStruct((7,), jnp.float32)).compile()

    monkeypatch.setenv("BITNET_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(compile_cache, "MIN_COMPILE_SECONDS", 0)
    compile_afresh()
    (entry,) = tmp_path.glob("xla-*/*-cache")
    written = entry.stat()
    compile_afresh()
    assert entry.stat().st_mtime_ns == written.st_mtime_ns
    os.truncate(entry, int(written.st_size * share))
    with warnings.catch_warnings(action="error"):
        compile_afresh()
    assert entry.stat().st_size > 0.9 * written.st_size


def test_the_compile_cache_is_in_use_while_jax_may_write_to_it(tmp_path, monkeypatch, own_compile_cache, capsys):
    monkeypatch.setenv("BITNET_JAX_CACHE", str(tmp_path))
    with compile_cache.caching_compiles():
        assert [entry["state"] for entry in report(capsys, "prune", "--all")["entries"]] == ["in use"]
    assert [entry["state"] for entry in report(capsys, "prune", "--all")["entries"]] == ["removed"]
