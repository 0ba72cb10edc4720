import errno
import fcntl
import os
import types

import huggingface_hub
import pytest
from huggingface_hub import errors

from bitnet_jax import InputError, StorageError
from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.opening import open_model
from bitnet_jax.system.files import explain_write_errors, file_lock, replacing
from bitnet_jax.system.hub import hub_file
from bitnet_jax.system.storage import Location
from tests.formats.models import bpe, random_model

pytestmark = pytest.mark.core


def test_a_failed_replacement_leaves_the_old_content_and_nothing_else(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "a") as temporary:
        temporary.write_text("new")
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_text() == "old"


def test_a_file_never_replaces_a_folder(tmp_path):
    Location.of(tmp_path / "a/mine").write(b"mine")
    with pytest.raises(StorageError, match="Can't write"):
        Location.of(tmp_path / "a").write(b"new")
    assert Location.of(tmp_path).files() == ["a/mine"]


@pytest.mark.parametrize("name", ["a[0]*?", "a::b", "a b#%20", "~a", "a\\b"])
def test_a_local_name_is_taken_literally(tmp_path, name):
    folder, other = Location.of(tmp_path / name), Location.of(tmp_path / "a0xy")
    for root in (folder, other):
        (root / "b/c").write(root.url.encode())
    assert (folder.names(), folder.files(), (folder / "b/c").read()) == (["b"], ["b/c"], folder.url.encode())
    folder.remove()
    assert not folder.exists() and not folder.names() and other.files() == ["b/c"]


@pytest.mark.parametrize(
    ("number", "kind", "advice"),
    [(errno.EACCES, InputError, "Name another"), (errno.ENOSPC, StorageError, "Free some space, or name another")],
)
def test_a_bad_path_is_told_from_a_full_disk(number, kind, advice):
    with pytest.raises(kind, match=f"Can't write it: why. {advice}"), explain_write_errors("it", "name another"):
        raise OSError(number, "why")


def test_a_lock_is_exclusive_or_says_that_it_is_none(tmp_path, monkeypatch, caplog):
    def lock():
        return file_lock(tmp_path, if_busy="Busy.", wait=False, if_unsupported="Take care.")

    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    with lock() as locked, pytest.raises(InputError, match="Busy"), lock():
        pass
    monkeypatch.setattr(fcntl, "flock", unsupported)
    with lock() as locked_without_support:
        assert locked and not locked_without_support and "no file locks. Take care." in caplog.text


def test_a_model_and_a_tokenizer_load_by_their_hub_name(tmp_path, monkeypatch):
    def download(model, file, revision):
        revisions.append(revision)
        if not (snapshot / file).exists():
            raise errors.EntryNotFoundError(file)
        return snapshot / file

    snapshot, revisions = export(random_model(bpe()), "hf", tmp_path / "commit"), []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert open_model("owner/model@branch").tokenizer.fingerprint == bpe().fingerprint
    assert revisions[0] == "branch" and set(revisions[1:]) == {"commit"}
    assert fixed_tokenizer(TokenizerConfig("pretrained", path="owner/model")).encode("the") == bpe().encode("the")
    with pytest.raises(InputError, match=r"has no m\.gguf"):
        open_model("owner/model/m.gguf")


@pytest.mark.parametrize(("status", "is_cached_as_absent"), [(404, False), (None, True), (None, False), (503, False)])
def test_an_unreachable_hub_file_is_not_taken_for_an_absent_one(monkeypatch, status, is_cached_as_absent):
    def fail(*_, **__):
        cause = OSError("no answer")
        cause.response = types.SimpleNamespace(status_code=status)
        raise errors.LocalEntryNotFoundError("not cached") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: is_cached_as_absent or None)
    if status == 404 or is_cached_as_absent:
        assert hub_file("a/b", "c.json", None) is None
    else:
        with pytest.raises(InputError, match=r"didn't give its c\.json \(no answer\)"):
            hub_file("a/b", "c.json", None)
