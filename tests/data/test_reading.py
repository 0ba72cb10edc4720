import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc

import pytest

from bitnet_jax.config import DataConfig
from bitnet_jax.data.reading import json_records, plain
from bitnet_jax.data.reading.documents import read_documents
from bitnet_jax.data.reading.options import Tally
from bitnet_jax.data.sources import evaluation_source
from bitnet_jax.errors import InputError

TEXTS = ['She said, "café; 猫".', "two\nlines\tand a tab", "  padded  "]


def zstd(content):
    return pytest.importorskip("zstandard").compress(content)


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}


def table(texts, delimiter=",", **dialect):
    out = io.StringIO()
    rows = [("id", "text"), *enumerate(texts)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **dialect).writerows(rows)
    return out.getvalue()


WRITERS = {
    "jsonl": lambda texts: "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in texts),
    "json": lambda texts: json.dumps([{"text": text, "score": -1.5e3, "ok": True} for text in texts], indent=2),
    "csv": table,
    "tsv": lambda texts: table(texts, "\t"),
    "txt": lambda texts: "\n<sep>\n".join(texts) + "\n",
}


@pytest.mark.core
@pytest.mark.parametrize("seed", range(60))
def test_documents_survive_any_way_of_saving(seed, read, write, awkward_text, monkeypatch):
    rng = random.Random(seed)
    for module in (plain, json_records):
        monkeypatch.setattr(module, "BLOCK_CHARACTERS", rng.choice([1, 7, 1000]))
    kind = list(WRITERS)[seed % len(WRITERS)]
    texts = [f"x{awkward_text(rng, rng.randrange(30))}y" for _ in range(rng.randint(1, 8))]
    text = WRITERS[kind](texts).rstrip("\n") + rng.choice(["", "\n", "\n\n\n"])
    text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    mark, encoding = rng.choice(
        [("", "utf-8"), *(("\ufeff", f"utf-{name}") for name in ("8", "16-le", "16-be", "32-le"))]
    )
    content, name = (mark + text).encode(encoding), f"my [1] dätä.{kind}"
    if suffix := rng.choice(["", *COMPRESSORS]):
        cut = rng.randrange(len(content))  # two members, as `cat` or a parallel compressor gives
        content, name = COMPRESSORS[suffix](content[:cut]) + COMPRESSORS[suffix](content[cut:]), f"{name}.{suffix}"
    path = write(rng.choice([name, name.upper()]), content)
    assert read(path, separator="<sep>" if kind == "txt" else None) == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(TEXTS, ";")),
        ("a.csv", table(TEXTS, "\t")),
        ("a.csv", table(TEXTS, quoting=csv.QUOTE_ALL)),
        ("a.csv", "sep=|\n" + table(TEXTS, "|")),
        ("a.csv", "Text\nExported on Monday, by Ann\n,\n" + table(TEXTS) + ",\n \n"),
        ("a.csv", table(TEXTS).replace("id,text", " ID , Text ")),
        ("a.csv", table(TEXTS[:1]) + "\ufeff" + table(TEXTS[1:])),
        ("a.json", WRITERS["jsonl"](TEXTS)),
        ("a.jsonl", WRITERS["json"](TEXTS)),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", "\n".join(json.dumps({"text": text}, indent=1) for text in TEXTS)),
        ("a.ndjson", "\n \n".join("\ufeff" + json.dumps({"text": text}) for text in TEXTS)),
        ("a.jsonl.gz", WRITERS["jsonl"](TEXTS)),
    ],
)
def test_ordinary_layouts(name, content, read, write):
    assert read(write(name, content)) == TEXTS


def test_plain_text_is_kept_as_it_is(read, write):
    assert read(write("a.txt", "\n 한\r\nb\rc\0\n\n")) == ["\n 한\nb\nc\0\n\n"]


def test_line_ends_can_be_kept(read, write):
    paths = write("a.txt", "a\r\nb\r"), write("b.jsonl", '{"text": "a\\r\\nb"}\r\n'), write("c.csv", 'text\r\n"a\r\nb"')
    assert read(*paths, keep_line_ends=True) == ["a\r\nb\r", "a\r\nb", "a\r\nb"]
    assert read(*paths) == ["a\nb\n", "a\nb", "a\nb"]


def test_one_column_keeps_its_commas(read, write):
    assert read(write("a.csv", 'text\nHello, world\n"Bye, ""you"""\n')) == ["Hello, world", 'Bye, "you"']


def test_tsv_that_never_quotes(read, write):
    assert read(write("a.tsv", 'id\ttext\n1\t"Hi," he said\n2\t"Go"\n')) == ['"Hi," he said', '"Go"']
    assert read(write("b.tsv", 'id\ttext\n2\t"Go"\n'), quotes=False) == ['"Go"']


def test_templates_and_nested_fields(read, write):
    path = write("a.jsonl", '{"q": "Why {x}?", "turns": [{"say": "So."}], "a.b": "!"}')
    assert read(path, text_key="{{Q}} {q}\n{turns.0.say}{a.b}") == ["{Q} Why {x}?\nSo.!"]


def test_parquet(read, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "a.PARQUET"
    columns = {"text": TEXTS, "meta": [{"title": "T"}] * 3, "some": ["a", None, "c"]}
    parquet.write_table(arrow.table(columns), path, row_group_size=2)
    assert read(path, text_key="{meta.title}: {text}") == [f"T: {text}" for text in TEXTS]
    with pytest.raises(InputError, match="row 2: the field 'some' is null"):
        read(path, text_key="some")
    with pytest.raises(InputError, match="'text', 'meta', 'some'"):
        read(path, text_key="body")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cut off"):
        read(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\r\n" * 100_000 + b"caf\xe9\n", r"line 100001: the byte 0xE9 .* data.encoding"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', r"line 2: the byte 0xE9 .* data.encoding"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,caf\xe9', r"line 4: the byte 0xE9"),
        ("a.txt", "no mark here".encode("utf-16-be"), "data.encoding=utf-16-be"),
        ("a.txt", "cut short".encode("utf-16")[:-1], "line 1: the byte"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', r"line 3: not valid JSON .* data.skip_bad_records"),
        ("a.jsonl", '{"asked": "a", "said": "b"}', r"line 1: .* 'asked', 'said'. Set data.text_key"),
        ("a.jsonl", '{"text": 7}', "line 1: the field 'text' is a number"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "twice"),
        ("a.jsonl", '{"text": "\\ud83d"}', "half of a character"),
        ("a.jsonl", '{"a":' * 100_000, "line 1: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "line 4: the array is cut off"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: there is more"),
        ("a.csv", "id;body\n1;a\n", "'id', 'body'"),
        ("a.csv", "id,text\n1,a, b\n", "line 2: the row has 3 cells"),
        ("a.csv", "text,id\na\nb,1\n", "line 2: the row has 1 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quoted cell is never closed"),
        ("a.tsv", 'id\ttext\n1\t"Go on\n2\tor stop"\n', "line 2: .* data.quotes"),
        ("a.csv", "text,text\na,b\n", "two columns"),
        ("a.txt", '{"text": "a"}\n', "looks like JSONL"),
        ("a.txt", "", "no text"),
        ("a.csv", "id,text\n", "no text"),
        ("a.pdf", "%PDF-1.7\n", "binary file"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_broken_input_is_refused_with_its_place(name, content, message, read, write):
    with pytest.raises(InputError, match=message) as caught:
        read(write(name, content))
    assert name in str(caught.value)


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("missing", [1, 500])
def test_a_cut_off_archive_is_never_taken_for_whole(suffix, missing, read, write, prose):
    archive = COMPRESSORS[suffix]("".join(prose(20)).encode())
    with pytest.raises(InputError, match="archive is cut off"):
        read(write(f"a.txt.{suffix}", archive[:-missing]), skip_bad_records=True)


def test_a_named_encoding_yields_to_a_byte_order_mark(read, write):
    paths = write("a.txt", "café €".encode("cp1252")), write("b.txt", "café €".encode("utf-8-sig"))
    assert read(*paths, encoding="cp1252") == ["café €"] * 2


@pytest.mark.parametrize(
    ("name", "content", "skipped"),
    [
        (
            "a.jsonl",
            b'{"text":"a"}\n{"te\n{"text":null}\n{"text":"\xff"}\n{"text":"' + b"x" * 99 + b'"}\n{"text":"b"}',
            4,
        ),
        ("a.csv", b'id,text\n1,a\n2,x,y\n3,"x"y\n4,b\n', 2),
        ("a.txt", b"a|good start, \xff bad end|b", 1),
    ],
)
def test_bad_records_can_be_skipped_and_counted(name, content, skipped, read, prepare, write, monkeypatch):
    monkeypatch.setattr(plain, "BLOCK_CHARACTERS", 4)
    settings = {"skip_bad_records": True, "max_record_bytes": 50, "separator": "|" if name == "a.txt" else None}
    assert read(write(name, content), **settings) == ["a", "b"]
    assert prepare(write(name, content), **settings).summary()["skipped_records"] == skipped


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '["'), ("a.csv", 'id,text\n1,"')])
def test_an_endless_record_is_refused_before_its_end(name, start, write):
    source = evaluation_source([str(write(name, start + "x" * 8_000_000))], DataConfig(max_record_bytes=200_000))
    tally = Tally()
    with pytest.raises(InputError, match="max_record_bytes"):
        list(read_documents(source.files[0], source.options, tally))
    assert tally.file_bytes < 1_000_000


@pytest.mark.parametrize("separator", [None, "<sep>"])
def test_one_huge_line_streams(separator, write):
    path = write("a.txt", b"x" * 30_000_000)
    source = evaluation_source([str(path)], DataConfig(separator=separator, max_record_bytes=1000))
    tracemalloc.start()
    size = sum(len(part) for part, _ in read_documents(source.files[0], source.options, Tally()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 30_000_000
    assert peak < size / 5
