"""Ollama's Modelfile. Ollama runs Go templates, so the chat template is rebuilt from how it renders."""

import json
import re
from typing import NamedTuple

from bitnet_jax.config import ModelConfig
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.errors import InputError
from bitnet_jax.formats.architectures import architecture_name
from bitnet_jax.formats.gguf.container import TQ_TYPES
from bitnet_jax.formats.sampling import OPTIONS
from bitnet_jax.weights.stored import StoredModel

MODELFILE, MODEL_FILE, ADAPTER_FILE = "Modelfile", "model.gguf", "adapter.gguf"
_MARK = re.compile(r"MESSAGE\d")


class Frame(NamedTuple):
    """The text that a chat template writes around the messages."""

    opening: str
    """Up to the first user's message, if there is no system message."""
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    generation_prompt: str

    def around(self, roles: list[str]) -> list[str]:
        after = {"system": self.after_system, "user": self.before_answer, "assistant": self.after_answer}
        first = self.before_system if roles[0] == "system" else self.opening
        return [first, *(after[role] for role in roles[:-1]), self.generation_prompt]


def has_own_engine(config: ModelConfig) -> bool:
    """Before 0.30, Ollama runs Qwen3 without llama.cpp: with no adapters or ternary types, and Qwen's tokenizer."""
    return architecture_name(config).startswith("qwen3")


def lacking_types(config: ModelConfig) -> tuple[str, ...]:
    return ("Q2_0", "PQ2_0", "I2_S", *TQ_TYPES * has_own_engine(config))


def modelfile(model: StoredModel, has_adapter: bool) -> str:
    conventions = model.conventions
    template = _go_template(frame_of(Renderer(model.tokenizer, conventions))) if conventions.chat_template else None
    # Ollama's own defaults truncate the distribution and penalize repetition, which `chat` doesn't.
    sampling = {name: option.neutral for name, option in OPTIONS.items()} | {"temperature": 0.7, **conventions.sampling}
    stops = [text for text, token in conventions.special_tokens.items() if token in conventions.stop_ids]
    lines = [
        f"FROM ./{MODEL_FILE}",
        *[f"ADAPTER ./{ADAPTER_FILE}"] * has_adapter,
        f'TEMPLATE """{template or "{{ .Prompt }}"}"""',
        *(f"PARAMETER {OPTIONS[name].ollama} {value}" for name, value in sampling.items()),
        # A Modelfile has no escapes. The GGUF file names these tokens too.
        *(f'PARAMETER stop "{text}"' for text in sorted(stops) if text.isprintable() and '"' not in text),
    ]
    return "\n".join(lines) + "\n"


def frame_of(renderer: Renderer) -> Frame:
    """Refuses a template whose text between the messages depends on more than their roles."""
    bos_id = renderer.conventions.bos_id
    bos = "" if bos_id is None else renderer.spell([bos_id])  # Ollama adds it.

    def around(roles: list[str]) -> list[str]:
        messages = [{"role": role, "content": f"MESSAGE{number}"} for number, role in enumerate(roles)]
        text = "".join(piece.text for piece in renderer.frame(messages, add_generation_prompt=True))
        return _MARK.split(text.removeprefix(bos))

    exchange = ["user", "assistant"]
    trials = [["user"], [*exchange * 2, "user"]]
    plain = around([*exchange, "user"])
    try:
        with_system = around(["system", "user"])
    except InputError:
        with_system = []
    if len(with_system) == 3:
        trials += [["system", *roles] for roles in trials]
    else:  # The template has no system message, so one opens the user's.
        with_system = [plain[0], "\n\n"]
    if len(plain) == 4:
        frame = Frame(plain[0], with_system[0], with_system[1], *plain[1:])
        if all(frame.around(roles) == around(roles) for roles in trials):
            return frame
    raise InputError(
        "The chat template frames a message differently from turn to turn, so Ollama's can't be derived from it. "
        "Export as gguf, and write a Modelfile with its TEMPLATE."
    )


def _go_template(frame: Frame) -> str:
    text = Frame(*(_go_literal(each) for each in frame))
    is_last = "eq (len (slice $.Messages $i)) 1"
    return (
        f"{{{{ if .System }}}}{text.before_system}{{{{ .System }}}}{text.after_system}"
        f"{{{{ else }}}}{text.opening}{{{{ end }}}}"
        "{{ range $i, $message := .Messages }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if {is_last} }}}}{text.generation_prompt}{{{{ else }}}}{text.before_answer}{{{{ end }}}}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not ({is_last}) }}}}{text.after_answer}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )


def _go_literal(text: str) -> str:
    """Go reads JSON's escapes. With no quote inside it, a literal can't end the Modelfile's string."""
    escaped = "\\x22".join(json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"'))
    return text and f'{{{{ "{escaped}" }}}}'
