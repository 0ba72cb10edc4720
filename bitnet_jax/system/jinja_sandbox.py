"""Runs Jinja as transformers does, in a child process whose time and memory are limited.

Jinja's own sandbox keeps a template from reaching Python, but not from looping or from doubling a string. Renders go
to the child in batches, so that it renders one batch while the caller prepares the next.
"""

import atexit
import contextlib
import functools
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from bitnet_jax.errors import BitnetError, InputError

LARGEST_SOURCE = 1 << 20
MEMORY_BYTES = 1 << 30
FEWEST_SECONDS, MOST_SECONDS = 2, 8
"""Of CPU time for one render, growing with its input."""
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_BATCH_BYTES = 1 << 16


class TemplateLimitError(InputError):
    """The template is at fault, and not one record."""


@dataclass(slots=True)
class Render:
    """`variables` is a JSON object. Its `generation_marks` go around what {% generation %} tags enclose."""

    source: str
    today: datetime | None
    variables: str
    outcome: str | dict[str, str] | None = None

    def started(self) -> "Render":
        _child(os.getpid()).submit(self)
        return self

    def result(self) -> str:
        if self.outcome is None:
            _child(os.getpid()).finish(self)
        if isinstance(self.outcome, str):
            return self.outcome
        assert self.outcome
        if "limit" in self.outcome:
            raise TemplateLimitError(
                f"The chat template {self.outcome['limit']}. Repair it, or name another in tokenizer.chat_template."
            )
        raise InputError(f"The chat template fails: {self.outcome['error'].rstrip('.')}.")


def start_render(source: str, today: datetime | None, variables: dict[str, Any]) -> Render:
    return Render(source, today, _encode(variables)).started()


def compile_error(source: str) -> str | None:
    """It is run without messages, so any other failure says nothing."""
    _child(os.getpid()).finish(render := start_render(source, None, {}))
    outcome = render.outcome if isinstance(render.outcome, dict) else {}
    return f"it {outcome['limit']}" if "limit" in outcome else outcome.get("syntax")


_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode
_decode = json.JSONDecoder().raw_decode


class _Child:
    """At most one batch is in flight, so the two processes never both wait to write."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: Any = None
        self._queued: list[Render] = []
        self._queued_bytes = 0
        self._in_flight: list[Render] = []
        atexit.register(self._stop, os.getpid())

    def submit(self, render: Render) -> None:
        if len(render.source) > LARGEST_SOURCE:
            render.outcome = {"limit": f"is longer than {LARGEST_SOURCE:,} characters"}
            return
        with self._lock:
            self._queued.append(render)
            self._queued_bytes += len(render.variables)
            if self._queued_bytes >= _BATCH_BYTES:
                self._exchange()

    def finish(self, render: Render) -> None:
        with self._lock:
            if not any(each is render for each in self._in_flight):
                self._exchange()
            if render.outcome is None:
                self._exchange(sends=False)

    def _exchange(self, sends: bool = True) -> None:
        """Collect the batch in flight, and send the next."""
        try:
            if self._in_flight:
                self._collect()
            if sends and self._queued:
                self._in_flight, self._queued, self._queued_bytes = self._queued, [], 0
                self._send()
        except BaseException:  # Ctrl-C may leave half a message in a pipe.
            self._queued, self._in_flight = self._in_flight + self._queued, []
            self._stop(os.getpid())
            raise

    def _send(self) -> None:
        if self._process is None:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)
        settings: dict[tuple[str, datetime | None], int] = {}
        numbers = [settings.setdefault((each.source, each.today), len(settings)) for each in self._in_flight]
        header = _encode([[(source, (today or datetime.now()).isoformat()) for source, today in settings], numbers])
        lines = "\n".join([header, *(each.variables for each in self._in_flight), ""])
        with contextlib.suppress(BrokenPipeError):  # `_collect` reports it.
            self._process.stdin.write(lines.encode(errors="surrogatepass"))
            self._process.stdin.flush()

    def _collect(self) -> None:
        if (line := self._process.stdout.readline()).endswith(b"\n"):
            outcomes = json.loads(line)
        elif (status := self._process.wait()) == -signal.SIGPROF:
            outcomes = [{"limit": f"runs for too long ({FEWEST_SECONDS} to {MOST_SECONDS} s, by the record's size)"}]
            self._stop(os.getpid())
        else:
            raise BitnetError(f"The process that renders chat templates ended with status {status}.")
        for place, render in enumerate(self._in_flight):
            render.outcome = outcomes[min(place, len(outcomes) - 1)]  # A limit ends the batch.
        self._in_flight = []

    def _stop(self, owner: int) -> None:
        if self._process is not None and owner == os.getpid():
            process, self._process = self._process, None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


@functools.cache
def _child(process_id: int) -> _Child:
    """A fork gets its own."""
    return _Child()


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> Any:
    import jinja2.sandbox

    class Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
        def getattr(self, obj: Any, attribute: str) -> Any:
            """Jinja tries `message.role` as an attribute first, and that exception takes most of a render's time."""
            if type(obj) is dict and not hasattr(dict, attribute):
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            return super().getattr(obj, attribute)

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.globals["raise_exception"] = refuse
    environment.filters |= {"tojson": to_json, "between": lambda text, marks: text.join(marks or ("", ""))}
    opening = "filter between(generation_marks)"
    template = environment.from_string(
        GENERATION_TAG.sub(lambda tag: tag[1] + ("endfilter" if tag[2] else opening) + tag[3], source)
    )
    template.globals = dict(template.globals)  # Each render copies them, which is slow from Jinja's ChainMap.
    return template


def _rendered(source: str, today: str, variables: bytes) -> str | dict[str, str]:
    signal.setitimer(signal.ITIMER_PROF, min(FEWEST_SECONDS + len(variables) / 50_000, MOST_SECONDS))
    template = None
    try:
        template, given = _compiled(source), _decode(variables.decode(errors="surrogatepass"))[0]
        text = template.render(given, strftime_now=datetime.fromisoformat(today).strftime)
    except MemoryError:
        return {"limit": f"needs more than {MEMORY_BYTES >> 30} GiB of memory"}
    except Exception as error:  # A template is a program, so it can fail in any way that Python can.
        problem = str(error)[:500] if template else _explain_syntax(error)
        return {"error": problem} | ({} if template else {"syntax": problem})
    if len(text) > LARGEST_SOURCE + 4 * len(variables):
        return {"limit": f"writes {len(text):,} characters for a conversation of {len(variables):,}"}
    return text


def _explain_syntax(error: Exception) -> str:
    """Python's own errors are about the code that Jinja generates."""
    is_pythons = isinstance(error, SyntaxError | RecursionError)
    return "its blocks are nested too deeply" if is_pythons else f"line {getattr(error, 'lineno', '?')}: {error}"


def _serve() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux" and (hard == resource.RLIM_INFINITY or hard > MEMORY_BYTES):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    while header := sys.stdin.buffer.readline():
        settings, numbers = json.loads(header)
        outcomes = []
        for number, variables in [(number, sys.stdin.buffer.readline()) for number in numbers]:
            outcomes.append(outcome := _rendered(settings[number][0], settings[number][1], variables))
            if isinstance(outcome, dict) and "limit" in outcome:
                break
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(_encode(outcomes).encode(errors="surrogatepass") + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
