"""Servers that fail. Both the web server and the Hub are stand-ins on the loopback interface."""

import gzip
import http.server
import io
import json
import random
import re
import socket
import threading
import zlib

import fsspec
import pytest

from bitnet_jax.errors import InputError
from tests.support import free_port

TEXT = random.Random(0).randbytes(400_000).hex()
HUB_FOLDER = "hf://datasets/owner/set"


class Handler(http.server.BaseHTTPRequestHandler):
    """`faults` holds what happens to the next downloads: a status, "reset", "drop", a function to call, or None."""

    def do_HEAD(self):
        self.answer(self.server.head_faults)

    def do_GET(self):
        web = self.server
        if not self.path.startswith("/api/"):
            web.requests.append(self.headers.get("Range"))
            return self.answer(web.faults)
        if web.head_faults:
            return self.send_error(web.head_faults.pop(0))
        listing = [{"type": "file", "path": web.name, "size": len(web.body), "oid": str(zlib.crc32(web.body))}]
        content = json.dumps(listing if "/tree/" in self.path else {"id": "owner/set"}).encode()
        self.start(200, {"Content-Length": len(content)})
        self.wfile.write(content)

    def answer(self, faults):
        web, fault = self.server, faults.pop(0) if faults else None
        if isinstance(fault, int):
            return self.start(fault, {"Content-Length": 0, **web.headers})
        if fault == "reset":
            return self.connection.shutdown(socket.SHUT_RDWR)
        if callable(fault):
            fault()
        body, headers = web.body, {"ETag": web.etag.format(zlib.crc32(web.body))} if web.etag else {}
        if asked := web.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            body = body[int(asked[1]) : int(asked[2] or len(body)) + 1]
            headers["Content-Range"] = f"bytes {asked[1]}-{int(asked[1]) + len(body) - 1}/{len(web.body)}"
        elif web.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
            body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
        self.start(206 if asked else 200, headers | {"Content-Length": len(body)})
        if self.command == "GET":
            self.wfile.write(body[: len(body) * 3 // 4] if fault == "drop" else body)

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def web(monkeypatch):
    web = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    web.handle_error = lambda *_: None  # A client may hang up early.
    web.name, web.body, web.url = "a.txt", TEXT.encode(), f"http://127.0.0.1:{web.server_port}"
    web.faults, web.head_faults, web.requests, web.waits, web.headers = [], [], [], [], {}
    web.ranges, web.etag, web.compresses = True, '"{}"', False
    monkeypatch.setattr("time.sleep", web.waits.append)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": web.url, "token": False})
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
    yield web
    web.shutdown()
    web.server_close()


def serve(web, name, text=TEXT):
    web.name, web.body = name, text.encode()
    if name.endswith(".gz"):
        web.body = gzip.compress(web.body, 1)
    if name.endswith(".parquet"):
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        content = io.BytesIO()
        parquet.write_table(arrow.table({"text": [text]}), content, compression="none")
        web.body = content.getvalue()


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.parquet"])
@pytest.mark.parametrize("is_hub", [False, True])
def test_failures_that_pass_are_waited_out(name, is_hub, read, web):
    serve(web, name)
    web.head_faults, web.faults = [503], [503, "reset", 429, 502, "drop", "drop"]
    assert read(f"{HUB_FOLDER if is_hub else web.url}/{name}") == [TEXT]
    assert web.faults == [] and len(web.waits) >= 3


@pytest.mark.parametrize(
    "settings", [{}, {"ranges": False}, {"etag": 'W/"{}"'}, {"etag": None}, {"compresses": True}], ids=str
)
def test_a_dropped_download_goes_on(settings, read, web):
    vars(web).update(settings)
    web.faults = ["drop", None] * 2
    assert read(f"{web.url}/a.txt") == [TEXT]
    assert web.requests[-1].endswith("-") if not settings else web.requests[-1] is None


@pytest.mark.parametrize("settings", [{}, {"ranges": False}, {"etag": 'W/"same"'}], ids=str)
def test_two_versions_are_never_spliced(settings, read, web):
    vars(web).update(settings)
    web.faults = ["drop", lambda: serve(web, "a.txt", TEXT[::-1])]
    with pytest.raises(InputError, match="changed while it was being read"):
        read(f"{web.url}/a.txt")


def test_the_parts_of_a_parquet_file_are_of_one_version(read, web):
    serve(web, "a.parquet")
    web.faults = [None, None, lambda: serve(web, "a.parquet", TEXT[::-1])]
    with pytest.raises(InputError, match="changed while it was being read"):
        read(f"{web.url}/a.parquet")


def test_a_file_that_changes_on_the_hub_is_refused(read, web):
    serve(web, "a.txt", TEXT * 7)
    web.faults = [None, 503, lambda: serve(web, "a.txt", TEXT[::-1] * 7)]
    with pytest.raises(InputError, match="changed while it was being read"):
        read(f"{HUB_FOLDER}/a.txt")


@pytest.mark.parametrize("name", ["a.txt.gz", "a.parquet"])
@pytest.mark.parametrize("is_hub", [False, True])
@pytest.mark.parametrize(("status", "message"), [(503, "503 Service Unavailable. .*later"), (403, "403 Forbidden. ")])
def test_a_lasting_failure_is_named(name, is_hub, status, message, read, web):
    serve(web, name)
    web.faults = [status] * 100
    with pytest.raises(InputError, match=f"^Can't read .*{name}: the server answered {message}"):
        read(f"{HUB_FOLDER if is_hub else web.url}/{name}")
    assert (len(web.requests) == 1) == (web.waits == []) == (status == 403)


def test_waits_grow_and_heed_the_server(read, web):
    web.faults, web.headers = [429] * 5, {"Retry-After": 3}
    assert read(f"{web.url}/a.txt") == [TEXT]
    assert web.waits == [3, 3, 3, 4, 8]


def test_a_wrong_address_is_not_retried(read, web):
    web.head_faults, web.faults = [404], [404]
    with pytest.raises(InputError, match="404 Not Found"):
        read(f"{web.url}/a.txt")
    with pytest.raises(InputError, match="the connection failed"):
        read(f"http://127.0.0.1:{free_port()}/a.txt")
    assert web.waits == []
