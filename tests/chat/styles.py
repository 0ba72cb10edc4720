"""Chat templates in the styles of well-known models, and conversations to put through them."""

import itertools
import json
import random

SMOLLM = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}<|im_start|>system\nYou help.<|im_end|>\n"
    "{% endif %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
LLAMA2 = r"""{%- set has_system = messages[0].role == 'system' %}
{%- for m in (messages[1:] if has_system else messages) %}
    {%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must take turns') }}{% endif %}
    {%- set lead = '<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' if has_system and loop.first else '' %}
    {%- if m.role == 'user' %}{{ bos_token + '[INST] ' + (lead + m.content) | trim + ' [/INST]' }}
    {%- else %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}
{%- endfor %}"""
LLAMA3 = r"""{{- bos_token }}
{%- for m in messages %}
    {{- '<|start_header_id|>' + ('ipython' if m.role == 'tool' else m.role) + '<|end_header_id|>\n\n' }}
    {%- if m.tool_calls %}
        {%- set call = m.tool_calls[0].function %}
        {{- '{"name": "' + call.name + '", "parameters": ' + call.arguments | tojson + '}' }}
    {%- else %}{{ m.content | trim }}{% endif %}
    {{- '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""
# Reasoning is kept only after the last question, and the last answer always has a place for it.
QWEN3 = r"""{%- set last = namespace(question=messages | length) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
    {%- if m.role == 'assistant' %}
        {%- set thought = m.reasoning_content or '' %}
        {{- '<|im_start|>assistant\n' }}
        {%- if loop.index0 > last.question and (loop.last or thought) %}
            {{- '<think>\n' + thought + '\n</think>\n\n' }}
        {%- endif %}
        {{- m.content }}
        {%- for call in m.tool_calls or [] %}
            {{- '<tool_call>' + call.function.name + call.function.arguments | tojson + '</tool_call>' }}
        {%- endfor %}
    {%- elif m.role == 'tool' %}{{ '<|im_start|>user\n<tool_response>' + m.content + '</tool_response>' }}
    {%- else %}{{ '<|im_start|>' + m.role + '\n' + m.content }}{% endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
# An answer loses its reasoning, and the prompt opens a thought.
R1 = r"""{%- for m in messages %}
    {%- if m.role == 'assistant' %}{{ '<|bot|>' + m.content.split('</think>')[-1] + '<|done|>' }}
    {%- else %}{{ '<|' + m.role + '|>' + m.content }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|bot|><think>\n' }}{% endif %}"""
# Tokens have a bar on one side, a result stands inside the model's turn, and the prompt has an empty thought.
GEMMA4 = r"""{%- for m in messages %}
    {%- if m.role == 'tool' %}{{ m.content + '<result|>' }}
    {%- else %}
        {%- if loop.first or messages[loop.index0 - 1].role != 'tool' %}{{ '<|turn>' + m.role + '\n' }}{% endif %}
        {%- if m.reasoning and loop.last %}{{ '<|channel>thought\n' + m.reasoning + '<channel|>' }}{% endif %}
        {%- for call in m.tool_calls or [] %}
            {{- '<|call>' + call.function.name }}
            {%- for key, value in call.function.arguments.items() %}{{ ' ' + key + '=' ~ value }}{% endfor %}
            {{- '<call|>' }}
        {%- endfor %}
        {{- '<|result>' if m.tool_calls else (m.content | trim) + '<turn|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}
    {{- '<|turn>assistant\n' + ('' if enable_thinking else '<|channel>thought\n<channel|>') }}
{%- endif %}"""
# Three tokens end a turn, and the one that ends an earlier answer also ends a thought.
GPT_OSS = r"""{%- for m in messages %}
    {%- set is_final = loop.last and not add_generation_prompt %}
    {%- if m.role != 'assistant' %}{{ '<|start|>' + m.role + '<|message|>' + m.content + '<|end|>' }}
    {%- elif m.tool_calls %}
        {%- set call = m.tool_calls[0].function %}
        {{- '<|start|>assistant to=' + call.name + '<|message|>' + call.arguments | tojson + '<|call|>' }}
    {%- else %}
        {%- if m.thinking and is_final %}
            {{- '<|start|>assistant<|channel|>analysis<|message|>' + m.thinking + '<|end|>' }}
        {%- endif %}
        {{- '<|start|>assistant<|channel|>final<|message|>' + m.content + ('<|return|>' if is_final else '<|end|>') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
SWITCHED_QWEN3 = QWEN3.removesuffix("{% endif %}") + (
    r"{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)
# Only the next message's header ends a turn.
GLM = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# The system message moves to the last question.
NEMO = r"""{%- for m in messages if m.role != 'system' %}
    {%- set system = messages[0].content + ' ' if loop.last and messages[0].role == 'system' else '' %}
    {{- '[Q]' + system + m.content + '[/Q]' if m.role == 'user' else m.content + eos_token }}
{%- endfor %}"""
# It always asks for another answer, and needs a list of tools.
COMMAND_R = r"""{%- for tool in tools %}{% endfor %}
{%- for m in messages %}{{ '<|open|><|' + m.role + '|>' + m.content + '<|text_end|><|close|>' }}{% endfor %}
{{- '<|open|><|assistant|>' }}"""
STYLES = {"smollm": SMOLLM, "llama2": LLAMA2, "llama3": LLAMA3, "qwen3": QWEN3}
_WORDS = ["self", "the", "parser", "日本", "é", "42", "a\nb", "(x)", "assistant", "[/INST]", "user:"]


def conversations(style, count=40):
    """As transformers takes them. An answer may repeat a question, or spell a part of the template."""
    rng = random.Random(0)

    def say(role):
        message = {"role": role, "content": " ".join(["so", *rng.choices(_WORDS, k=rng.randrange(4))])}
        thinks = role == "assistant" and style == "qwen3" and rng.random() < 0.5
        return message | ({"reasoning_content": "let me see"} if thinks else {})

    for _ in range(count):
        messages = [say("system")] * rng.randrange(2)
        for _ in range(rng.randint(1, 3)):
            messages.append(say("user"))
            if style in ("llama3", "qwen3") and rng.random() < 0.4:
                call = {"type": "function", "function": {"name": "look", "arguments": {"at": "é"}}}
                messages += [say("assistant") | {"content": "", "tool_calls": [call]}, say("tool")]
            messages.append(say("assistant"))
        yield messages


def answers(style, messages, eos_token):
    """What the assistant writes in each of its turns, worked out without the template."""
    last_question = max(place for place, message in enumerate(messages) if message["role"] == "user")
    for place, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        text, thought = message["content"], message.get("reasoning_content", "")
        if "tool_calls" in message:
            calls = {"qwen3": '<tool_call>look{"at": "é"}</tool_call>'}
            text = calls.get(style, '{"name": "look", "parameters": {"at": "é"}}')
        if style == "qwen3" and place > last_question and (thought or place == len(messages) - 1):
            text = f"<think>\n{thought}\n</think>\n\n{text}"
        yield {"llama2": f" {text} {eos_token}", "llama3": f"{text}<|eot_id|>"}.get(style, f"{text}<|im_end|>")


def chat(*texts):
    """The user and the assistant in turn."""
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def bracketed(renderer, content, **options):
    """The text, with what is scored in brackets."""
    ids, weights, _ = renderer.render(content, **options)
    runs = itertools.groupby(zip(ids, weights, strict=True), lambda pair: pair[1])
    texts = ((weight, renderer.spell([token for token, _ in run])) for weight, run in runs)
    return "".join(f"[[{text}]]" if weight else text for weight, text in texts)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
