"""YAML to plain values, leaving unquoted scalars for the settings' types to interpret."""

import codecs
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from bitnet_jax.config.fields import Unquoted
from bitnet_jax.errors import InputError
from bitnet_jax.system.files import explain_read_errors

_MERGE_TAG = "tag:yaml.org,2002:merge"
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "seq", "map")
}
_MAX_DEPTH = 16
_MAX_FILE_BYTES = 16 << 20


def read_yaml_file(path: Path) -> Any:
    with explain_read_errors(path):
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is too large to be a config. Training text goes in data.train.")
        content = path.read_bytes()
    boms = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
    encoding = next((name for bom, name in boms.items() if content.startswith(bom)), "utf-8-sig")
    try:
        return parse_yaml(content.decode(encoding), str(path))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid UTF-8. Save the config as UTF-8.") from error


def parse_yaml(text: str, origin: str) -> Any:
    try:
        node = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Check indents, colons and quotes."
        raise InputError(f"{origin}{line}: not valid YAML ({error.problem}). {advice}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{origin}: not valid YAML text. Save it as UTF-8.") from error
    return None if node is None else _value(node, origin, 0)


def _value(node: yaml.Node, origin: str, depth: int) -> Any:
    where = f"{origin}, line {node.start_mark.line + 1}"
    if node.tag not in _PLAIN_TAGS:
        raise InputError(f"{where}: the tag {node.tag} isn't supported. Write a plain value, or put it in quotes.")
    if depth > _MAX_DEPTH:
        raise InputError(f"{where}: nested too deeply. Does an alias refer to itself?")
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else Unquoted(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, origin, depth + 1) for item in node.value]
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, item in node.value:
        value = _value(item, origin, depth + 1)
        if key.tag == _MERGE_TAG and isinstance(value, dict):
            merged |= value
        elif not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{where}: a key must be a word. Put text with braces in quotes.")
        elif key.value in own:
            raise InputError(f"{origin}, line {key.start_mark.line + 1}: duplicate key {key.value}. Keep one.")
        else:
            own[key.value] = value
    return merged | own


def split_override(override: str, is_text: Callable[[str], bool]) -> tuple[str, Any]:
    """The key and the value of `key=value`. `is_text` says which keys take text."""
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"An override has the form section.key=value, with no spaces; got {override!r}.")
    # YAML would cut text at ` #`, and read `---` or `{a} {b}` as syntax.
    syntax = ("'", '"') if is_text(key.strip()) else ("'", '"', "[", "{")
    is_yaml = text.lstrip().startswith(syntax)
    return key.strip(), parse_yaml(text, f"the override {override!r}") if is_yaml else Unquoted(text)
