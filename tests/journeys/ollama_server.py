"""An Ollama server of the tests' own, on a loopback port."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import urllib.request

from tests.support import free_port, wait_until


class Ollama:
    def __init__(self, home):
        self._program = shutil.which("ollama")
        assert self._program, "These tests need ollama in PATH: micromamba install -c conda-forge ollama"
        self._port = free_port()
        own = {"OLLAMA_HOST": f"127.0.0.1:{self._port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": f"{home}/models"}
        self._env, self._log = os.environ | own | {"HOME": str(home)}, home / "ollama.log"

    @contextlib.contextmanager
    def serving(self):
        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self._port)) == 0

        with self._log.open("w") as log:
            server = subprocess.Popen([self._program, "serve"], env=self._env, stdout=log, stderr=log)
        try:
            wait_until(is_listening, server)
            yield self
        finally:
            server.terminate()
            server.wait()

    def create(self, name, folder):
        done = subprocess.run(
            [self._program, "create", name], cwd=folder, env=self._env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    def chat(self, name, messages, **fields):
        options = {"temperature": 0, "num_predict": 32, "num_thread": 1}
        body = {"model": name, "messages": messages, "stream": False, "options": options, **fields}
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}/api/chat", json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
            return json.load(reply)
