import pytest

from bitnet_jax.data.chat_templates import BUILT_IN
from bitnet_jax.data.rendering.messages import read_conversation
from bitnet_jax.inference.replies import ReplyForm, ReplyStream
from tests.chat.styles import COMMAND_R, GEMMA4, GPT_OSS, R1, SWITCHED_QWEN3, chat

CHATML, FINAL = BUILT_IN["chatml"], "<|channel|>final<|message|>"
MARKS_ANSWERS = CHATML.replace(
    "(message.content or '')", "'ok<|say|>' * (message.role == 'assistant') + message.content"
)
NO_THINKING = {"enable_thinking": False}


@pytest.fixture
def streamed(renderer_of):
    """Feeds `written` to a stream as a model would write it, and gives the stream and the text that it passed on."""

    def run(template, written, variables=None, stop=()):
        renderer, shown = renderer_of(template), ""
        prompt = renderer.render(read_conversation(chat("q"))._replace(variables=variables), add_generation_prompt=True)
        stream = ReplyStream(ReplyForm(renderer), prompt.ids, stop)
        for token in [*renderer.render(written, as_tokens=renderer.special_tokens).ids, None]:
            if not (stream.ended or stream.stopped):
                shown += stream.add_token(
                    token, b"" if token is None else renderer.tokenizer.token_bytes[token], token is None
                )
        return stream, shown

    return run


@pytest.mark.parametrize(
    ("template", "variables", "written", "reasoning", "answer", "content"),
    [
        (CHATML, None, " é <b>", "", " é <b>", " é <b>"),
        (CHATML, None, "<", "", "<", "<"),
        (CHATML, None, "<think>r</think>\n\na", "r", "a", "a"),
        (CHATML, None, "a <think>r</think>", "", "a <think>r</think>", "a <think>r</think>"),
        (SWITCHED_QWEN3, None, "<think>\n\n</think>\n\na", "", "a", "a"),
        (SWITCHED_QWEN3, None, "<think>\nunfinished", "unfinished", "", ""),
        (SWITCHED_QWEN3, NO_THINKING, "a", "", "a", "a"),
        (R1, None, "r</think>a", "r", "a", "a"),
        (GEMMA4, None, "a", "", "a", "a"),
        (GEMMA4, {"enable_thinking": True}, "<|channel>thought\nr<channel|>a", "r", "a", "a"),
        (GPT_OSS, None, f"{FINAL}a", "", "a", "a"),
        (GPT_OSS, None, f"<|channel|>analysis<|message|>r<|end|><|start|>assistant{FINAL}a", "r", "a", "a"),
        (COMMAND_R, None, "a<|text_end|>", "", "a<|text_end|>", "a"),
        (MARKS_ANSWERS, None, "ok<|say|>a", "", "ok<|say|>a", "a"),
    ],
)
def test_a_reply_is_taken_apart(streamed, template, variables, written, reasoning, answer, content):
    stream, shown = streamed(template, written, variables)
    reply = stream.reply
    assert (reply.raw, reply.reasoning, reply, reply.content, shown) == (written, reasoning, answer, content, content)


def test_the_token_that_ends_a_thought_ends_the_reply_only_after_its_answer(streamed):
    stream, shown = streamed(GPT_OSS, f"{FINAL}a<|end|><|start|>user")
    assert stream.ended and (shown, stream.reply) == ("a", "a")


def test_a_stop_string_applies_to_the_answer_alone(streamed):
    stream, shown = streamed(SWITCHED_QWEN3, "<think>\nr.\n</think>\n\na.b", stop=["\n", "."])
    assert stream.stopped and (shown, stream.reply.reasoning) == ("a", "r.")
