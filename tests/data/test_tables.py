"""Tables without a header, files that only describe a folder, and the advice about a missing field."""

import json
import re
import shlex

import pytest

from bitnet_jax import load_config
from bitnet_jax.config import DataConfig, SourceConfig, TokenizerConfig
from bitnet_jax.data import preparation
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from bitnet_jax.errors import InputError

BOOKS = ["It was a dark night, and the rain fell. " * 9, "The sun rose over the hill. " * 9]


def advised_settings(read, path):
    """The settings in the error about `path`, as a shell would pass them."""
    with pytest.raises(InputError) as caught:
        read(path)
    words = re.findall(r'data\.(?:text|prompt)_key=(?:"[^"]*"|\w+)', str(caught.value))
    settings = load_config("quickstart", shlex.split(" ".join(words))).data
    return {"text_key": settings.text_key, "prompt_key": settings.prompt_key}


@pytest.mark.parametrize(
    ("name", "content", "key", "expected"),
    [
        ("a.tsv", "up\tThe sky, too\ndown\tThe sea, too\n", "2", ["The sky, too", "The sea, too"]),
        ("a.tsv", "up\tThe sky\r\n\r\ndown\tThe sea", "{2}: {1}", ["The sky: up", "The sea: down"]),
        ("a.tsv", '"Go on\tup\n"Hi," he said\tdown\n', "1", ['"Go on', '"Hi," he said']),
        ("a.tsv", "2\tfirst\n1\tsecond\n2\tthird\n", "2", ["first", "second", "third"]),
        ("a.tsv", "2\tfirst\nNA\tsecond\n5\tthird\n", "2", ["first", "second", "third"]),
        ("a.tsv", "1\tfirst\n2\tsecond\n3\tthird\n", "{1}{2}", ["1first", "2second", "3third"]),
        ("a.tsv", "Capital?\tRome\nSum?\t2\nColour?\tRed\n", "2", ["Rome", "2", "Red"]),
        ("a.csv", '3,"A, b","two\nlines"\n4,C,d\n1,2,3\n', "3", ["two\nlines", "d", "3"]),
        ("a.csv", "up;One, two\ndown;Three\nup;Four, five\n", "2", ["One, two", "Three", "Four, five"]),
        ("a.csv", "sep=|\na,b|c\nd,e|f\n", "2", ["c", "f"]),
        ("a.csv", "Hello, world\nBye\nAgain\n", "1", ["Hello, world", "Bye", "Again"]),
        ("a.csv", "0,1\nup,The sky\ndown,The sea\n", "1", ["The sky", "The sea"]),
        ("a.csv", "Sales\nname,2024\nup,The sky\n", "2024", ["The sky"]),
        ("a.csv", "name,2024\nup,17\n", "{2024}", ["17"]),
    ],
)
def test_columns_by_number(name, content, key, expected, read, write):
    assert read(write(name, content), text_key=key) == expected


@pytest.mark.parametrize(
    ("content", "key", "message"),
    [
        ("a,b\nc,d\n", "3", "no column 3. Columns count from 1, and the rows have 2"),
        ("a,b\nc,d\n", "0", "no column 0. Columns count from 1"),
        ("a;b,c\nd;e,f\n", "2", "Set data.delimiter"),
        ("A title\na,b\nc,d\n", "2", "line 1: the row has 1 cells, and other rows 2"),
        ("a,b\nc,d\ne,f,g\n", "2", "line 3: the row has 3 cells"),
    ],
)
def test_a_table_without_a_header_is_never_guessed_at(content, key, message, read, write):
    with pytest.raises(InputError, match=message):
        read(write("a.csv", content), text_key=key)


def test_a_tsv_of_one_column_is_not_cut_at_its_commas(read, write):
    path = write("a.tsv", "Hello, world\nBye, you\n")
    with pytest.raises(InputError, match=r"Set data\.delimiter"):
        read(path, text_key="1")
    assert read(path, text_key="1", delimiter="\t") == ["Hello, world", "Bye, you"]


def test_a_number_that_names_one_column_and_counts_another_is_refused(read, write):
    with pytest.raises(InputError, match="1 may mean column 1, or column 2"):
        read(write("a.tsv", "Moons?\t1\nCapital?\tParis\nSky?\tblue\n"), text_key="1")


def test_the_advice_for_a_table_without_a_header_reads_every_row(read, write):
    path = write("a.tsv", "up\tThe sky is blue.\ndown\tThe sea is green.\n")
    assert read(path, **advised_settings(read, path)) == ["The sky is blue.", "The sea is green."]


def test_the_example_of_a_template_has_every_field_of_text(read, write):
    with pytest.raises(InputError, match=re.escape(r'"{a}\n{b}\n{c}"')):
        read(write("a.jsonl", '{"id": 1, "a": "x", "b": "y", "c": "z"}'))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("info.csv", "title,author\nNight,Ann\n"),
        ("index.tsv", "a.txt\t1851\n"),
        ("metadata.json", json.dumps({"books": ["Night"]}, indent=1)),
        ("years.json", "[1851, 1852]"),
        ("index.jsonl", '{"title": "Night"}\n{"title": "Sun"}\n'),
    ],
)
def test_a_catalogue_among_books_is_left_out(name, content, read, write, tmp_path, caplog):
    for file, text in (("a.txt", BOOKS[0]), ("b.txt", BOOKS[1]), (name, content), ("z.csv", "id,text\n1,More\n")):
        write(f"books/{file}", text)
    assert read(tmp_path / "books") == [*BOOKS, "More"]
    assert re.search(f"Leaving out .*{name}", caplog.text)
    with pytest.raises(InputError, match="no field 'body'"):
        read(tmp_path / "books", text_key="body")
    with pytest.raises(InputError, match=name):
        read(tmp_path / "books/a.txt", tmp_path / "books" / name)


def test_data_that_lacks_its_field_is_not_taken_for_a_catalogue(read, write, tmp_path):
    write("set/notes.txt", "From Ann")
    write("set/rows.csv", f"id,body\n1,{BOOKS[1]}\n")
    with pytest.raises(InputError, match=r"'id', 'body'.* If this file isn't part of the data"):
        read(tmp_path / "set")
    write("books/a.txt", BOOKS[0])
    write("books/b.jsonl", '{"title": "Night"}\n{"text": "More"}\n')
    with pytest.raises(InputError, match=r"line 1: .*skip_bad_records"):
        read(tmp_path / "books")


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", '{"text": "a"}'), ("a.csv", "id,text\n1,a")])
def test_the_limit_of_a_record_may_be_huge(name, content, read, write):
    assert read(write(name, content), max_record_bytes=10**30) == ["a"]


def test_a_bare_string_is_one_path(write, documents, tmp_path):
    path, tokenizer = str(write("a.txt", "text")), ByteTokenizer()
    for train in (path, (SourceConfig(path),)):
        settings = DataConfig(train=train, validation_fraction=0, cache_dir=str(tmp_path / ".cache"))
        (stream,) = preparation.prepare(settings, TokenizerConfig("byte")).train.values()
        assert documents(stream, tokenizer) == ["text"]
    assert documents(preparation.encode_files(path, DataConfig(), tokenizer), tokenizer) == ["text"]
