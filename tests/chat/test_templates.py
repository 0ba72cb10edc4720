"""Templates in the styles that published models have: their turns, their ends, their prompts and their limits."""

import json
import multiprocessing
import random

import pytest

from bitnet_jax import InputError, load_config
from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data.chat_templates import BUILT_IN
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.rendering.messages import LARGEST_CONVERSATION, MOST_MESSAGES, read_conversation
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from bitnet_jax.system import jinja_sandbox
from tests.chat import styles
from tests.chat.styles import COMMAND_R, GEMMA4, GLM, GPT_OSS, NEMO, R1, SWITCHED_QWEN3, bracketed, chat, write_jsonl
from tests.formats.models import bpe

SYSTEM = {"role": "system", "content": "S"}


def calling(arguments, content=None, count=1):
    calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}] * count
    return {"role": "assistant", "content": content, "tool_calls": calls}


def thinking(key):
    return [*chat("q"), {"role": "assistant", "content": "a", key: "r"}]


WITH_TOOL = [*chat("q"), calling({"x": 1}), {"role": "tool", "content": "t"}, {"role": "assistant", "content": "a"}]
OSS_QUESTION, FINAL = "<|start|>user<|message|>q<|end|><|start|>assistant", "<|channel|>final<|message|>"
TAGGED = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}Well, "
    "{% generation %}{{ m.content }}INSIDE{% endgeneration %}OUTSIDE{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
TURNS = {
    "two ends": (GPT_OSS, chat(*"qaqb"), f"{OSS_QUESTION}[[{FINAL}a<|end|>]]{OSS_QUESTION}[[{FINAL}b<|return|>]]"),
    "an end inside a turn": (
        GPT_OSS,
        thinking("reasoning_content"),
        f"{OSS_QUESTION}[[<|channel|>analysis<|message|>r<|end|><|start|>assistant{FINAL}a<|return|>]]",
    ),
    "a call's own end": (
        GPT_OSS,
        WITH_TOOL,
        f'{OSS_QUESTION}[[ to=f<|message|>{{"x": 1}}<|call|>]]'
        f"<|start|>tool<|message|>t<|end|><|start|>assistant[[{FINAL}a<|return|>]]",
    ),
    "a result inside the turn": (
        GEMMA4,
        WITH_TOOL,
        "<|turn>user\nq<turn|>\n<|turn>assistant\n[[<|call>f x=1<call|><|result>]]t<result|>[[a<turn|>]]\n",
    ),
    "a thought that the prompt opens": (
        GEMMA4,
        thinking("thinking"),
        "<|turn>user\nq<turn|>\n<|turn>assistant\n<|channel>thought\n[[r<channel|>a<turn|>]]\n",
    ),
    "no end": (GLM, chat(*"qaqb"), "<|user|>q<|assistant|>[[a<|user|>]]q<|assistant|>[[b<|user|>]]"),
    "a system message that moves": (NEMO, [SYSTEM, *chat(*"qaq")], "[Q]q[/Q][[a<|endoftext|>]][Q]S q[/Q]"),
    "a prompt that is always there": (
        COMMAND_R,
        chat("q", "a"),
        "<|open|><|user|>q<|text_end|><|close|><|open|><|assistant|>[[a<|text_end|><|close|>]]<|open|><|assistant|>",
    ),
    "an end in no usual spelling": (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}[e~[ {% endfor %}"
        "{{ 'assistant:' * add_generation_prompt }}",
        chat("q[e~[", "a[e~[b"),
        "user:q[e~[[e~[ assistant:[[a[e~[b[e~[]] ",
    ),
    "content in parts": (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>{% endfor %}",
        chat("q", "a"),
        "q<|end|>[[a<|end|>]]",
    ),
    "inline reasoning that would be dropped": (
        R1,
        chat("q", "<think>x</think>a", "q", "<think>\nr</think>b"),
        "<|user|>q<|bot|>[[a<|done|>]]<|user|>q<|bot|><think>\n[[r</think>b<|done|>]]",
    ),
    "inline reasoning for a template that wants a field": (
        GEMMA4.replace("m.content | trim", "m.content.split('</think>')[-1]"),
        chat("q", "<think>r</think>a"),
        "<|turn>user\nq<turn|>\n<|turn>assistant\n<|channel>thought\n[[r<channel|>a<turn|>]]\n",
    ),
    "generation tags": (
        TAGGED.replace("INSIDE", "<|end|>.").replace("OUTSIDE", ""),
        [*chat("q"), {"role": "assistant", "content": "x", "weight": 0}, *chat("q", "a")],
        "<|user|>q<|assistant|>Well, x<|end|>.<|user|>q<|assistant|>Well, [[a<|end|>.]]",
    ),
    "tags that leave out the end": (
        TAGGED.replace("INSIDE", "").replace("OUTSIDE", "<|end|>"),
        chat("q", "a"),
        "<|user|>q<|assistant|>Well, [[a<|end|>]]",
    ),
    "an empty answer": (R1, chat("q", ""), "<|user|>q<|bot|>[[<|done|>]]"),
}


@pytest.mark.parametrize("name", TURNS)
def test_exactly_the_assistants_tokens_are_scored(renderer_of, name):
    template, messages, expected = TURNS[name]
    assert bracketed(renderer_of(template), messages) == expected


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        (GPT_OSS, {"<|return|>", "<|call|>"}),
        (GPT_OSS.replace("m.thinking and", "false and"), {"<|return|>", "<|call|>", "<|end|>"}),
        (GEMMA4, {"<turn|>", "<|result>"}),
        (GLM, {"<|user|>", "<|tool|>"}),
        (COMMAND_R, {"<|close|>"}),
    ],
)
def test_a_model_stops_at_each_end_that_is_never_inside_a_turn(renderer_of, template, ends):
    renderer = renderer_of(template)
    assert {renderer.spell([token]) for token in renderer.for_conversations().stop_ids} == ends


@pytest.mark.parametrize(
    "template", [*styles.STYLES.values(), R1, GEMMA4, GPT_OSS, GLM, NEMO, COMMAND_R, BUILT_IN["plain"]]
)
def test_a_layout_gives_what_marks_give(renderer_of, template):
    renderer, rng = renderer_of(template, bpe()), random.Random(0)
    words = ["self", " ", "\n", "%s", "%", '"', "\\", "é", "assistant", "User:\n", "[/Q]", "<", "the"]
    for _ in range(40):
        texts = ("so" + "".join(rng.choices(words, k=rng.randrange(5))) for _ in range(2 * rng.randint(1, 3)))
        messages = chat(*texts)
        assert renderer.render(messages) == renderer.render([each | {"name": "n"} for each in messages])


@pytest.mark.parametrize(
    ("written", "given", "expected"),
    [
        ("call.function.arguments | tojson", '{"x":1}', '{"x": 1}'),
        ("call.function.arguments", {"x": 1}, "{'x': 1}"),
        ("'' + call.function.arguments", {"x": "é"}, '{"x": "é"}'),
        ("call.function.arguments if call.function.arguments is string else 'an object'", {"x": 1}, "an object"),
        (
            "call.function.arguments if call.function.arguments is string else call.function.arguments | tojson",
            '{"x":1}',
            '{"x":1}',
        ),
    ],
)
def test_arguments_reach_the_template_as_given_unless_it_would_mangle_them(renderer_of, written, given, expected):
    calls = f"{{% for call in m.tool_calls or [] %}}{{{{ call.function.name }}}} {{{{ {written} }}}}{{% endfor %}}"
    renderer = renderer_of(f"{{% for m in messages %}}{{{{ m.content or '' }}}}{calls}<|end|>{{% endfor %}}")
    assert bracketed(renderer, [*chat("q"), calling(given)]) == f"q<|end|>[[f {expected}<|end|>]]"


@pytest.mark.parametrize(
    ("template", "messages", "problem"),
    [
        ("{{ messages[0].content }}<|end|>", chat("q", "a"), "leaves out or moves message 2"),
        ("{% for m in messages | reverse %}{{ m.content }}<|end|>{% endfor %}", chat("q", "a"), "question"),
        ("{% for m in messages %}{{ m.content | length }}{{ m.content }}{% endfor %}", chat("q", "a"), "rewrites"),
        (GPT_OSS, [*chat("q"), calling({}, count=2)], "leaves out tool calls of message 2"),
        (R1.replace("'<|bot|>'", "'<|bot|></think>'"), chat("q", "<think>r</think>a"), "an empty thought"),
    ],
)
def test_a_template_that_cannot_be_read_is_refused_with_the_setting(renderer_of, template, messages, problem):
    with pytest.raises(InputError, match=f"{problem}.*tokenizer.chat_template"):
        renderer_of(template).render([messages[0] | {"name": "n"}, *messages[1:]])


@pytest.mark.parametrize(
    ("template", "answer", "record", "asked"),
    [
        (R1, {"content": "a"}, {}, "<|bot|>"),
        (R1, {"content": "<think>r</think>a"}, {}, "<|bot|><think>"),
        (R1, {"content": "<think>\nr</think>a"}, {}, "<|bot|><think>\n"),
        (GEMMA4, {"content": "a"}, {}, "<|turn>assistant\n"),
        (GEMMA4, {"content": "a", "reasoning": "r"}, {}, "<|turn>assistant\n<|channel>thought\n"),
        (SWITCHED_QWEN3, {"content": "a"}, {}, "assistant\n"),
        (SWITCHED_QWEN3, {"content": "a"}, {"chat_template_kwargs": {"enable_thinking": False}}, "</think>\n\n"),
    ],
)
def test_a_tuned_model_is_asked_with_a_prompt_that_training_had(
    prepare, template_file, tmp_path, template, answer, record, asked
):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [*chat("q"), {"role": "assistant", **answer}], **record}])
    corpus = prepare(path, tokenizer=(config := TokenizerConfig("byte", chat_template=template_file(template))))
    [(ids, scored)] = corpus.train["all"].record(0).sequences
    prompt = Renderer(corpus.tokenizer, corpus.conventions).render(chat("q"), add_generation_prompt=True)
    assert prompt.ids == ids[: scored.argmax()].tolist() and prompt.text.endswith(asked)
    resumed = prepare(path, tokenizer=config, given=(corpus.tokenizer, corpus.conventions))
    assert (resumed.folder, resumed.conventions) == (corpus.folder, corpus.conventions)


@pytest.mark.parametrize(
    "value", ["{enable_thinking: false}", '{"enable_thinking": false}', "'{\"enable_thinking\": false}'"]
)
def test_template_variables_become_the_templates_defaults(prepare, template_file, tmp_path, value):
    settings = "tokenizer.kind=byte", f"tokenizer.chat_template={template_file(SWITCHED_QWEN3)}"
    config = load_config("quickstart", [*settings, f"tokenizer.chat_template_kwargs={value}"]).tokenizer
    corpus = prepare(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}]), tokenizer=config)
    renderer, [(ids, scored)] = Renderer(corpus.tokenizer, corpus.conventions), corpus.train["all"].record(0).sequences
    assert renderer.spell(ids[scored]) == "a<|im_end|>"
    for variables, end in ((None, "</think>\n\n"), ({"enable_thinking": True}, "assistant\n")):
        asked = read_conversation(chat("q"))._replace(variables=variables)
        assert renderer.render(asked, add_generation_prompt=True).text.endswith(end)


def test_a_variable_that_the_template_never_reads_is_not_ignored(prepare, tmp_path, caplog):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", "a"), "chat_template_kwargs": {"effort": 1}}])
    prepare(path)
    assert "doesn't take effort" in caplog.text
    with pytest.raises(InputError, match=r"chat_template_kwargs has no effect.*effort"):
        prepare(path, tokenizer=TokenizerConfig("byte", chat_template="chatml", chat_template_kwargs='{"effort": 1}'))


def of_a_model(template):
    return Renderer(ByteTokenizer(), Conventions(chat_template=template))


LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
ENDLESS = {
    "a loop": (f"{{% if 'q' in messages[0].content %}}{LOOP}{{% endif %}}", "runs for too long"),
    "a huge string": ("{{ messages[0].content * 10**10 }}", "memory"),
    "a huge output": ("{{ messages[0].content * 10**7 }}", r"writes \d+,000,000 characters"),
    "a huge source": ("{{ messages }}" + " " * 2**20, "is longer than"),
    "deep blocks": ("{% for m in messages %}" * 30 + "{% endfor %}" * 30, "nested too deeply"),
    "a recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    "a way into Python": ("{{ messages[0].__class__.__mro__ }}", "unsafe"),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_models_own_template_is_stopped_and_the_next_one_runs(name):
    template, problem = ENDLESS[name]
    with pytest.raises(InputError, match=f"The chat template .*{problem}"):
        of_a_model(template).render(chat("q"), add_generation_prompt=True)
    assert of_a_model("{{ messages[0].content }}").render(chat("q")).text == "q"


def test_a_template_past_its_limit_is_not_skipped_record_by_record(prepare, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}] * 3)
    given = ByteTokenizer(), Conventions(chat_template=ENDLESS["a huge string"][0])
    with pytest.raises(jinja_sandbox.TemplateLimitError):
        prepare(path, tokenizer=TokenizerConfig("byte"), given=given, skip_bad_records=True)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat(*"qa" * (MOST_MESSAGES // 2 + 1))},
        {"messages": chat("q", "a"), "tools": [{"name": "f", "description": "x" * LARGEST_CONVERSATION}]},
    ],
    ids=["messages", "tools"],
)
def test_an_oversized_record_is_refused(prepare, tmp_path, record):
    with pytest.raises(InputError, match=r"line 1: the conversation has .* limit"):
        prepare(write_jsonl(tmp_path / "a.jsonl", [record]))


def test_the_templates_work_is_linear_in_a_records_messages(renderer_of, monkeypatch):
    renderer, sent = renderer_of(styles.QWEN3), []
    renderer.render(chat(*"qa" * 100))
    started = jinja_sandbox.Render.started
    monkeypatch.setattr(jinja_sandbox.Render, "started", lambda self: sent.append(self.variables) or started(self))
    assert sum(renderer.render(chat(*"qa" * 2000)).weights) == 2 * 2000 + len("<think>\n\n</think>\n\n")
    assert [len(json.loads(each)["messages"]) for each in sent] == [4000, 4000]


def text_in_a_fork(text):
    return of_a_model("{{ messages[0].content }}!").render(chat(text)).text


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_renders_in_a_process_of_its_own():
    assert text_in_a_fork("a") == "a!"
    results = multiprocessing.get_context("fork").SimpleQueue()
    (child := multiprocessing.get_context("fork").Process(target=lambda: results.put(text_in_a_fork("b")))).start()
    child.join(60)
    assert (child.exitcode, results.get(), text_in_a_fork("c")) == (0, "b!", "c!")
