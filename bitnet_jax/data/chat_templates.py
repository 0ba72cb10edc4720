"""Chat templates as source: the built-in ones, those in files, and the edits that a tuned model's template gets."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitnet_jax.errors import InputError
from bitnet_jax.system.files import explain_read_errors
from bitnet_jax.system.jinja_sandbox import LARGEST_SOURCE, compile_error

# Each writes tool calls as Hermes and Qwen do, which llama.cpp and vLLM can parse.
_CALLS = r"""
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments if call.function.arguments is string else call.function.arguments | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}"""
BUILT_IN = {
    "chatml": r"""{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' + tools | tojson + '\n</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}CALLS
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}""".replace("CALLS", _CALLS),
    # It needs no token but the end of text.
    "plain": r"""{%- if tools %}
    {{- 'Tools: ' + tools | tojson + '\n' }}
{%- endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':\n' + (message.content or '') }}CALLS
    {{- (eos_token if message.role == 'assistant' else '') + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:\n' }}
{%- endif %}""".replace("CALLS", _CALLS),
}

_TOKEN = re.compile(r"<[|｜][\w▁|:-]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_turn>|</?s>")
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "generation_marks")
_CAPTURE = "{%- set as_published %}\n"
_REPLACEMENT = re.compile(r"\{\{ '' \}\}\{% endset %\}\n\{\{- as_published\[.*\}\}")


def load_template(name: str) -> str:
    """What `tokenizer.chat_template` names."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    path, fix = Path(name).expanduser(), f"Name a Jinja file, or one of: {', '.join(BUILT_IN)}."
    with explain_read_errors(path):
        if "{{" in name or not path.is_file() or path.stat().st_size > LARGEST_SOURCE:
            raise InputError(f"tokenizer.chat_template={name[:80]} is neither built in nor a template's file. {fix}")
        try:
            problem = compile_error(template := path.read_text("utf-8-sig"))
        except UnicodeDecodeError as error:
            problem = str(error)
    if problem:
        raise InputError(f"{path} isn't a usable Jinja template in UTF-8: {problem}. Repair it.")
    if path.suffix == ".json" or "messages" not in template:
        raise InputError(f"{path} isn't a chat template, which is Jinja alone and writes `messages`. {fix}")
    return template


def spelled_tokens(text: str) -> list[str]:
    """What looks like a special token in a template or in its output, such as <|im_end|>."""
    return list(dict.fromkeys(_TOKEN.findall(_COMMENT.sub("", text))))


def unread_variables(template: str | None, variables: Mapping[str, Any]) -> list[str]:
    words = _words(template or "")
    return [name for name in variables if name not in words or name in _OWN_VARIABLES]


@functools.lru_cache(maxsize=16)
def _words(template: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_][A-Za-z0-9_]*", template))


def with_defaults(template: str | None, variables: Mapping[str, Any], setting: str) -> str | None:
    """The template itself sets each variable that its caller doesn't, so that every program gets them."""
    if unread := unread_variables(template, variables):
        raise InputError(f"{setting} has no effect: the model has no chat template that takes {unread[0]}. Remove it.")
    for name, value in variables.items():
        start = f"{{%- set {name} = {name} if {name} is defined else "
        if template and (line := f"{start}{_literal(value)} %}}\n") not in template:
            template = line + re.sub(f"{re.escape(start)}.* %}}\n", "", template, count=1)
    return template


def with_prompt_replaced(template: str, old: str, new: str) -> str:
    """A generation prompt that ends in `old` ends in `new`. A caller can still ask for thinking that `new` closes."""
    applies = "add_generation_prompt" + " and enable_thinking is not true" * new.startswith(old)
    replaced = f"as_published[:-{len(old)}] + {_literal(new)}"
    return (
        f"{_CAPTURE}{template.removesuffix(chr(10))}{{{{ '' }}}}{{% endset %}}\n"
        f"{{{{- {replaced} if {applies} and as_published.endswith({_literal(old)}) else as_published }}}}"
    )


def with_own_prompt(template: str) -> str:
    """Undoes `with_prompt_replaced`."""
    return _REPLACEMENT.sub("", template.replace(_CAPTURE, "", 1)) if _CAPTURE in template else template


def _literal(value: Any) -> str:
    """JSON, but for the null that Jinja lacks."""
    return re.sub(r'("(?:[^"\\]|\\.)*")|null', lambda found: found[1] or "none", json.dumps(value, ensure_ascii=False))
