"""YAML to plain values, leaving unquoted scalars for the settings' types to interpret."""

import codecs
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from bitnet_jax.config.fields import Unquoted, brief
from bitnet_jax.errors import InputError
from bitnet_jax.system.files import explain_read_errors

_MERGE_TAG = "tag:yaml.org,2002:merge"
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "seq", "map")
}
_MAX_DEPTH = 16
_MAX_FILE_BYTES = 16 << 20
# Aliases of aliases multiply, so a few lines can stand for billions of values.
_MAX_REPEATED_VALUES = 200_000
_TOO_DEEP = f"nested more than {_MAX_DEPTH} levels deep. Look for extra brackets, or an alias that refers to itself."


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
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{origin}, line {number}: YAML doesn't allow the character U+{error.character:04X}. "
            "Remove it, or save the text as UTF-8 if it is in another encoding."
        ) from error
    except RecursionError:
        raise InputError(f"{origin}: {_TOO_DEEP}") from None
    except (ValueError, OverflowError) as error:
        raise InputError(f"{origin}: not valid YAML ({error}). Put text with a backslash in single quotes.") from error
    if node is None:
        return None
    _check_size(node, origin)
    return _value(node, origin)


def _check_size(root: yaml.Node, origin: str) -> None:
    """Walk the document as if its aliases were written out, but only until that proves too much."""
    seen: set[yaml.Node] = set()
    repeated_values = repeated_characters = 0
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > _MAX_DEPTH:
            raise InputError(f"{origin}, line {node.start_mark.line + 1}: {_TOO_DEEP}")
        if node in seen:
            repeated_values += 1
            repeated_characters += len(node.value)
        if repeated_values > _MAX_REPEATED_VALUES or repeated_characters > _MAX_FILE_BYTES:
            raise InputError(f"{origin}: its aliases (*name) expand to more than a config can hold. Use fewer of them.")
        seen.add(node)
        if isinstance(node, yaml.CollectionNode):
            children = node.value if isinstance(node, yaml.SequenceNode) else itertools.chain(*node.value)
            pending += ((child, depth + 1) for child in children)


def _value(node: yaml.Node, origin: str) -> Any:
    where = f"{origin}, line {node.start_mark.line + 1}"
    if node.tag not in _PLAIN_TAGS:
        raise InputError(f"{where}: the tag {node.tag} isn't supported. Write a plain value, or put it in quotes.")
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else Unquoted(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, origin) for item in node.value]
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, item in node.value:
        value = _value(item, origin)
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
    return key.strip(), parse_yaml(text, f"the override {brief(override)}") if is_yaml else Unquoted(text)
