"""What the commands print on standard output."""

import json
from collections.abc import Iterable
from typing import Any

from bitnet_jax.errors import showable
from bitnet_jax.system.console import format_bytes


def print_stream(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print()


def print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    width = max(map(len, report))
    for key, value in report.items():
        is_size = isinstance(value, int) and key.endswith(("bytes_per_device", "limit_bytes"))
        print(showable(f"{key.replace('_', ' '):<{width}}  {format_bytes(value) if is_size else _readable(value)}"))


def _readable(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key.replace('_', ' ')} {_readable(item)}" for key, item in value.items())
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return f"[{', '.join(map(_readable, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "unknown", True: "yes", False: "no"}[value]
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.5g}" if isinstance(value, float) else str(value)
