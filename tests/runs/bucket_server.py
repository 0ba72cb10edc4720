"""A loopback stand-in for the part of Google Cloud Storage's JSON API that our three clients use."""

import email
import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def respond(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        _, found, name = url.path.partition("/b/bucket/o")
        with self.server.lock:
            if not found:
                reply = (200, {"name": "bucket"}) if url.path.rstrip("/").endswith("/b/bucket") else (404, None)
            elif name.strip("/"):
                reply = self.one_object(name[1:])
            else:
                reply = self.listing() if self.command == "GET" else self.upload()
        status, content, *extra = reply
        if status >= 400:
            content = {"error": {"code": status, "message": "refused"}}
        payload = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in ({"Content-Length": len(payload), "Content-Type": "application/json"} | dict(*extra)).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def describe(self, name):
        content, generation = self.server.objects[name]
        numbers = {"size": str(len(content)), "generation": str(generation), "metageneration": "1"}
        dates = dict.fromkeys(("timeCreated", "updated"), "2026-01-01T00:00:00.000Z")
        return {"kind": "storage#object", "bucket": "bucket", "name": name, **numbers, **dates}

    def precondition_fails(self, name):
        generation = str(self.server.objects.get(name, (None, 0))[1])
        return self.query.get("ifGenerationMatch", generation) != generation

    def store(self, name, content):
        if self.precondition_fails(name):
            return 412, None
        self.server.objects[name] = content, next(self.server.generations)
        return 200, self.describe(name)

    def upload(self):
        kind = self.query["uploadType"]
        if kind == "media":
            return self.store(self.query["name"], self.body)
        if kind == "multipart":
            head = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            details, content = email.message_from_bytes(head + self.body).get_payload()
            return self.store(json.loads(details.get_payload())["name"], content.get_payload(decode=True))
        if "upload_id" not in self.query:
            self.server.uploads.append(self.query.get("name") or json.loads(self.body)["name"])
            place = f"http://{self.headers['Host']}/upload/storage/v1/b/bucket/o?uploadType=resumable"
            return 200, {}, {"Location": f"{place}&upload_id={len(self.server.uploads) - 1}"}
        return self.store(self.server.uploads[int(self.query["upload_id"])], self.body)

    def listing(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        names = sorted(name for name in self.server.objects if name.startswith(prefix))
        nested = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        folders = sorted({name[: name.index(delimiter, len(prefix)) + 1] for name in nested})
        items = [self.describe(name) for name in names if name not in nested]
        return 200, {"kind": "storage#objects", "items": items, "prefixes": folders}

    def one_object(self, path):
        name, _, copy = map(unquote, path.partition("/rewriteTo/b/bucket/o/"))
        if name not in self.server.objects:
            return 404, None
        if self.precondition_fails(name):
            return 412, None
        content, generation = self.server.objects[name]
        if copy:
            return 200, {"done": True, "resource": self.store(copy, content)[1]}
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b""
        if self.query.get("ifGenerationNotMatch") == str(generation):
            return 304, b""
        if self.query.get("alt") != "media":
            return 200, self.describe(name)
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if "Range" not in self.headers:
            return 200, content, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(content) - int(last), 0)
        part = content[start : int(last) + 1 if first and last else None]
        return 206, part, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"}


@contextmanager
def serve_bucket(empty_folder):
    """Yields the objects of gs://bucket, and an environment that keeps every Google client on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.uploads, server.generations, server.lock = {}, [], itertools.count(1), threading.Lock()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        environment = {
            **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{host}"),
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), host),
            "NO_GCE_CHECK": "true",
            "HOME": str(empty_folder),
            "CLOUDSDK_CONFIG": str(empty_folder),
            "GOOGLE_APPLICATION_CREDENTIALS": str(empty_folder / "none.json"),
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        }
        try:
            yield server.objects, environment
        finally:
            server.shutdown()
