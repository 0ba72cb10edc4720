"""Puts every chat template in some folders through eight conversations, and compares the result with transformers'.

    python -m experiments.benchmarks.templates llama.cpp/models/templates trl/trl/chat_templates

It needs the extra `peers`. Each word of a conversation is unique, so the check needn't know any template.
"""

import argparse
import collections
import logging
import re
from pathlib import Path
from typing import Any

from bitnet_jax import InputError
from bitnet_jax.data.rendering.conventions import conventions_of
from bitnet_jax.data.rendering.messages import REASONING_KEYS, read_conversation
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.tokenizer_loading import with_chat_template
from bitnet_jax.data.tokenizers.base import END_OF_TEXT
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from bitnet_jax.system.jinja_sandbox import GENERATION_TAG

_OWN, _OTHERS = re.compile(r"own\d"), re.compile(r"other\d")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "k"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "d", "parameters": _PARAMETERS}}]


def _said(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def _calls(*numbers: int) -> list[dict[str, Any]]:
    """The calls, and their results."""
    functions = ((f"call0000{each}", {"name": "look", "arguments": {"key": f"own{each}"}}) for each in numbers)
    calls = [{"id": call_id, "type": "function", "function": function} for call_id, function in functions]
    results = (_said("tool", f"other{each}", name="look", tool_call_id=f"call0000{each}") for each in numbers)
    return [_said("assistant", "", tool_calls=calls), *results]


_FIRST, _SECOND = ([_said("user", f"other{each}"), _said("assistant", f"own{each}")] for each in (1, 2))
CONVERSATIONS = {
    "plain": _FIRST,
    "multi-turn": _FIRST + _SECOND,
    "system": [_said("system", "other3"), *_FIRST, *_SECOND],
    "reasoning": [*_FIRST, _SECOND[0], _SECOND[1] | dict.fromkeys(REASONING_KEYS, "own3")],
    "inline reasoning": [_FIRST[0], _said("assistant", "<think>\nown3\n</think>\n\nown1")],
    "tool call": [_FIRST[0], _calls(3)[0]],
    "tool result": [_FIRST[0], *_calls(3), _FIRST[1], *_SECOND],
    "tool results": [_FIRST[0], *_calls(3, 4), _FIRST[1]],
}


def verdict(path: Path, name: str) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    source, messages, tools = path.read_text(), CONVERSATIONS[name], _TOOLS if "tool" in name else None
    has_tags, ends = bool(GENERATION_TAG.search(source)), {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}
    try:
        [theirs], spans = render_jinja_template([messages], tools, None, source, has_tags, **ends)
    except Exception:
        theirs = None
    try:
        tokenizer = with_chat_template(ByteTokenizer(), str(path))
        pieces = Renderer(tokenizer, conventions_of(tokenizer)).frame(read_conversation(messages)._replace(tools=tools))
    except InputError:
        return "both refuse" if theirs is None else "refused"
    text, scored = "".join(each.text for each in pieces), "".join(each.text for each in pieces if each.is_scored)
    is_fuller = theirs is None or not {*_OWN.findall(text)} <= {*_OWN.findall(theirs)}
    if has_tags and not is_fuller:
        is_right = scored.startswith("".join(theirs[start:stop] for start, stop in spans[0]))
    else:
        is_right = {*_OWN.findall(text)} == {*_OWN.findall(scored)}
    if not is_right or _OTHERS.search(scored):
        return "WRONG"
    if is_fuller:
        return "read, with what transformers drops or refuses"
    return "the same text" if text == theirs else "an end token added" if _ends_later(text, theirs) else "WRONG"


def _ends_later(ours: str, theirs: str) -> bool:
    return theirs.startswith(re.sub(r"\s*<[^<>]+>\Z", "", ours))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    paths = sorted(path for folder in parser.parse_args().folders for path in folder.rglob("*.jinja"))
    logging.disable(logging.WARNING)
    verdicts = {path: {name: verdict(path, name) for name in CONVERSATIONS} for path in paths}
    for name in CONVERSATIONS:
        print(f"{name}: {dict(collections.Counter(own[name] for own in verdicts.values()).most_common())}")
    for path, own in verdicts.items():
        if problems := {name: each for name, each in own.items() if each in ("refused", "WRONG")}:
            print(f"{path.name}: {problems}")
    read = sum(own["plain"] != "both refuse" and "refused" not in own.values() for own in verdicts.values())
    print(f"{read} of {len(paths)} are read with every conversation that transformers takes.")


if __name__ == "__main__":
    main()
