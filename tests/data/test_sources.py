import gzip
import io
import json
import random

import fsspec
import pytest

from bitnet_jax.config.data import SourceConfig
from bitnet_jax.errors import InputError


def test_a_folder_is_read_in_order_without_hidden_or_binary_files(read, write, tmp_path, caplog):
    for name in ("b.txt", "a/z.md", "c", ".hidden.txt", ".git/config", "__MACOSX/b.txt", "Thumbs.db", "b.txt~"):
        write(f"books/{name}", name)
    write("books/cover.png", b"\x89PNG\r\n\x1a\n")
    write("books/noise.bin", random.Random(0).randbytes(500))
    write("books/empty.txt", "")
    (tmp_path / "books/a/loop").symlink_to(tmp_path / "books")
    assert read(tmp_path / "books") == ["a/z.md", "b.txt", "c"]
    assert "cover.png" in caplog.text
    assert "noise.bin" in caplog.text


def test_globs_and_lists(read, write, tmp_path):
    for name in ("b.txt", "a.txt", "deep/c.txt", "d.md"):
        write(f"x/{name}", name)
    assert read(tmp_path / "x/**/*.txt") == ["a.txt", "b.txt", "deep/c.txt"]
    assert read(tmp_path / "x/d.md", tmp_path / "x/?.*") == ["d.md", "a.txt", "b.txt"]


def test_a_data_set_s_readme_is_not_data(read, write, tmp_path):
    write("set/README.md", "About")
    write("set/data/0.jsonl", '{"text": "a"}')
    assert read(tmp_path / "set") == ["a"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("x/story.text", "Did you mean .*story.txt"), ("x/*.csv", "No file matches"), ("empty", "no files")],
)
def test_missing_files(pattern, message, read, write, tmp_path):
    write("x/story.txt", "a")
    write("empty/.keep", "")
    with pytest.raises(InputError, match=message):
        read(tmp_path / pattern)


@pytest.mark.parametrize(
    ("name", "option"), [("a.txt", "text_key"), ("a.jsonl", "separator"), ("a.jsonl", "delimiter")]
)
def test_an_option_that_nothing_uses_is_refused(name, option, read, write):
    path = str(write(name, "a"))
    with pytest.raises(InputError, match=f"data.{option} has no effect"):
        read(path, **{option: "x"})
    with pytest.raises(InputError, match=rf"data.train\[0\].{option} has no effect"):
        read(SourceConfig((path,), **{option: "x"}))


def test_a_validation_file_is_never_trained_on(read, write, tmp_path):
    write("x/train.txt", "train")
    held = str(write("x/valid.txt", "valid"))
    assert read(tmp_path / "x", validation=(held,)) == ["train"]
    with pytest.raises(InputError, match="both training and validation"):
        read(held, validation=(held,))


def test_folders_and_globs_in_a_bucket(read, tmp_path):
    root = f"memory://{tmp_path.name}"
    bucket = fsspec.filesystem("memory")
    for name in ("b.txt", "a/c.txt", ".git/d.txt"):
        bucket.pipe(f"{root}/{name}", name.encode())
    assert read(root) == ["a/c.txt", "b.txt"]
    assert read(f"{root}/*.txt") == ["b.txt"]
    bucket.pipe(f"{root}/b.txt", b"other")
    assert read(f"{root}/b.txt") == ["other"]
    bucket.rm(root, recursive=True)


@pytest.mark.parametrize("etags", [True, False])
def test_an_edited_url_is_read_again(etags, read, server):
    server.etags = etags
    for text in ("first", "other"):
        server.files["/a.jsonl.gz"] = gzip.compress(json.dumps({"text": text}).encode())
        assert read(f"{server.url}/a.jsonl.gz?download=true") == [text]


def test_an_unchanged_url_is_downloaded_once(read, server):
    server.files["/a.txt"] = b"text"
    assert read(f"{server.url}/a.txt") == read(f"{server.url}/a.txt") == ["text"]
    assert server.sent == 4


@pytest.mark.parametrize("ranges", [True, False])
def test_parquet_from_a_web_server(ranges, read, server):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    content = io.BytesIO()
    parquet.write_table(arrow.table({"text": ["a", "b"]}), content)
    server.files["/a.parquet"], server.ranges = content.getvalue(), ranges
    assert read(f"{server.url}/a.parquet") == ["a", "b"]


def test_max_tokens_leaves_the_rest_undownloaded(prepare, server):
    server.files["/big.txt"] = b"some words " * 6_000_000
    assert prepare(f"{server.url}/big.txt", f"{server.url}/big.txt?2", max_tokens=5000).train_tokens == 5000
    assert server.sent < 30_000_000  # what the sockets' buffers took, of 132 MB


def test_web_failures_name_the_url(read, server, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(InputError, match=r"none\.txt: .*404"):
        read(f"{server.url}/none.txt")
    server.files["/a.txt"], server.drop_after = b"words " * 100_000, 300_000
    with pytest.raises(InputError, match=r"Can't read .*a\.txt"):
        read(f"{server.url}/a.txt")
    server.content_type = "text/html"
    with pytest.raises(InputError, match="web page"):
        read(f"{server.url}/a.txt")
    with pytest.raises(InputError, match="fsspec"):
        read("nonsense://a.txt")
