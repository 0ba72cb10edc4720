import http.server
import random
import re
import threading
import zlib

import numpy as np
import pytest

from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.data import preparation


@pytest.fixture
def prepare(tmp_path):
    """`prepare` with this test's own cache, and by default bytes for tokens and nothing held out."""

    def run(*train, tokenizer=None, **settings):
        entries = tuple(entry if hasattr(entry, "weight") else str(entry) for entry in train)
        settings = {"validation_fraction": 0.0, "cache_dir": str(tmp_path / ".cache"), **settings}
        return preparation.prepare(DataConfig(train=entries, **settings), tokenizer or TokenizerConfig("byte"))

    return run


@pytest.fixture
def documents():
    """The documents of a token stream."""

    def split(stream, tokenizer):
        ids = stream.read()
        return [tokenizer.decode(part[1:]) for part in np.split(ids, np.flatnonzero(ids == tokenizer.eos_id))[1:]]

    return split


@pytest.fixture
def read(prepare, documents):
    """The documents that training would see."""

    def run(*train, **settings):
        corpus = prepare(*train, **settings)
        return [text for stream in corpus.train.values() for text in documents(stream, corpus.tokenizer)]

    return run


@pytest.fixture
def write(tmp_path):
    def run(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return run


@pytest.fixture(scope="session")
def prose():
    """Makes `count` different documents of made-up words."""

    def make(count, seed=0, words=60):
        rng = random.Random(seed)
        known = ["".join(rng.choices("etaoinshrdlcué", k=rng.randint(1, 9))) for _ in range(500)]
        return [f"{' '.join(rng.choices(known, k=words))}.\nNumber {index}" for index in range(count)]

    return make


@pytest.fixture(scope="session")
def awkward_text():
    """Makes a string of what tokenizers and readers tend to lose."""
    parts = [*"▁▅\0\t\n ,;\"'\\{}\x85\u2028\xa0\ufffd", "    ", "\n\n", "<|endoftext|>", "<unk>", "<0x41>", "</s>"]
    parts += ["👩‍👩‍👧", "e\u0301", "ﬁ", "吾輩は猫である", "مرحبا", "the", " and", "tion", "1234", "a" * 40]

    def make(rng, length):
        points = [rng.choice([rng.randrange(0x20, 0xD800), rng.randrange(0x10000, 0x110000)]) for _ in range(4)]
        return "".join(rng.choices([*parts, *map(chr, points)], k=length))

    return make


@pytest.fixture
def server():
    """A loopback web server. Put bytes in `files`; `sent` counts the bytes of the bodies."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.start()

        def do_GET(self):
            body = self.start()[: web.drop_after]
            try:
                for start in range(0, len(body), 1 << 16):
                    web.sent += self.wfile.write(body[start : start + (1 << 16)])
            except ConnectionError:
                pass

        def start(self):
            body = web.files.get(self.path.partition("?")[0])
            if body is None:
                self.send_error(404)
                return b""
            asked = web.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            self.send_response(206 if asked else 200)
            if web.etags:
                self.send_header("ETag", f'"{zlib.crc32(body)}"')
            if asked:
                self.send_header("Content-Range", f"bytes {asked[1]}-{asked[2]}/{len(body)}")
                body = body[int(asked[1]) : int(asked[2]) + 1]
            self.send_header("Content-Type", web.content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def log_message(self, *_):
            pass

    web = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    web.files, web.sent, web.ranges, web.etags, web.drop_after = {}, 0, True, True, None
    web.content_type, web.url = "application/octet-stream", f"http://127.0.0.1:{web.server_port}"
    threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
    yield web
    web.shutdown()
    web.server_close()
