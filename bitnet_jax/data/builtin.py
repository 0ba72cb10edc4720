"""`builtin:python`: text that every Python installation has."""

import sysconfig
from pathlib import Path

from bitnet_jax.errors import InputError

PREFIX = "builtin:"

# Installed packages, tests, generated tables, and parts that distributions often leave out.
_LEFT_OUT = {
    *("site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__", "__phello__"),
    *("encodings", "entities.py", "_opcode_metadata.py", "stringprep.py", "locale.py", "token.py", "this.py"),
    *("idlelib", "tkinter", "turtledemo", "turtle.py", "lib2to3", "distutils", "ensurepip", "venv", "sitecustomize.py"),
    *("_pydecimal.py", "_pydatetime.py", "_pyio.py", "_pyrepl", "xml", "xmlrpc", "unittest", "multiprocessing"),
    *("asyncio", "email", "ctypes", "msilib"),
}


def builtin_paths(name: str) -> list[Path]:
    if name != f"{PREFIX}python":
        raise InputError(f"There is no source {name}. The only built-in one is {PREFIX}python.")
    paths = _source_files(Path(sysconfig.get_path("stdlib")))
    if not paths:
        raise InputError(f"This Python comes without its source, so {name} is empty. Set data.train to a text file.")
    return paths


def _source_files(folder: Path) -> list[Path]:
    found = []
    for path in sorted(folder.iterdir()):
        if path.name in _LEFT_OUT or path.name.startswith(("_sysconfig", "config-", ".")):
            continue
        if path.is_dir():
            found += _source_files(path)
        elif path.suffix == ".py" and _is_utf8(path.read_bytes()):
            found.append(path)
    return found


def _is_utf8(content: bytes) -> bool:
    try:
        return bool(content.decode())
    except UnicodeDecodeError:
        return False
