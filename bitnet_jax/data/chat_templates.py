"""Chat templates: the built-in ones, those in files, and running one as transformers does."""

import functools
import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from bitnet_jax.errors import InputError
from bitnet_jax.system.files import explain_read_errors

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

_TOKEN = re.compile(r"<[|｜][\w▁-]+[|｜]>|<(?:start|end)_of_turn>|</?s>")
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_LARGEST_FILE_BYTES = 1 << 20


def load_template(name: str) -> str:
    """What `tokenizer.chat_template` names."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    path, fix = Path(name).expanduser(), f"Name a Jinja file, or one of: {', '.join(BUILT_IN)}."
    with explain_read_errors(path):
        if "{{" in name or not path.is_file() or path.stat().st_size > _LARGEST_FILE_BYTES:
            raise InputError(f"tokenizer.chat_template={name[:80]} is neither built in nor a template's file. {fix}")
        try:
            template = path.read_text("utf-8-sig")
            _compiled(template)
        except (UnicodeDecodeError, jinja2.TemplateSyntaxError) as error:
            place = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise InputError(f"{path}{place}: this isn't a Jinja template in UTF-8 ({error}). Repair it.") from error
    if path.suffix == ".json" or "messages" not in template:
        raise InputError(f"{path} isn't a chat template, which is Jinja alone and writes `messages`. {fix}")
    return template


def spelled_tokens(template: str) -> list[str]:
    """What looks like a special token in a template, such as <|im_end|>."""
    return list(dict.fromkeys(_TOKEN.findall(_COMMENT.sub("", template))))


def run_template(template: str, today: datetime | None, **variables: Any) -> str:
    try:
        return _compiled(template).render(strftime_now=(today or datetime.now()).strftime, **variables)
    except Exception as error:  # A template is a program, so it can fail in any way that Python can.
        raise InputError(f"The chat template fails: {str(error).rstrip('.')}.") from error


@functools.lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals["raise_exception"], sandbox.filters["tojson"] = refuse, to_json
    # transformers' own tag for the assistant's text writes nothing.
    return sandbox.from_string(
        _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", template)
    )
