"""Models that were tuned in published models' styles, judged by their answers."""

import json
import os

import pytest

import bitnet_jax
from bitnet_jax import cli
from bitnet_jax.inference import Chat
from tests.chat.styles import GEMMA4, GPT_OSS, R1, SWITCHED_QWEN3, chat, write_jsonl

TABLE = {"red?": "rose", "blue?": "sky", "wet?": "rain", "hot?": "sun"}
NO_THINKING = '{"enable_thinking": false}'
STYLES = {"r1": R1, "gemma4": GEMMA4, "gpt-oss": GPT_OSS, "qwen3": SWITCHED_QWEN3}


@pytest.fixture
def tuned(tiny, template_file, tmp_path):
    def train(template, *overrides, thought=None):
        records = [{"messages": chat(*pair)} for pair in TABLE.items()]
        for record in records if thought else ():
            record["messages"][-1]["reasoning_content"] = thought
        settings = f"""tokenizer.chat_template={template_file(template)} data.validation_fraction=0 model.width=64
            data.train={write_jsonl(tmp_path / "a.jsonl", records)} model.ffn=128 model.context=64 train.steps=200
            train.batch_size=4 train.log_every=100 optimizer.name=muon optimizer.lr=0.01 eval.every=0
            checkpoint.every_steps=0"""
        return bitnet_jax.train(tiny(*settings.split(), *overrides, name="tuned")).run_dir

    return train


@pytest.mark.peer
@pytest.mark.parametrize("style", STYLES)
def test_a_model_answers_and_stops_in_all_three_programs(tuned, tmp_path, style):
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import llama_cpp
    import torch
    import transformers

    run = tuned(STYLES[style], *[f"tokenizer.chat_template_kwargs={NO_THINKING}"] * (style == "qwen3"))
    model, folder = bitnet_jax.load(run), bitnet_jax.export(run, "hf", tmp_path / "hf")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, path = (
        transformers.AutoTokenizer.from_pretrained(folder),
        bitnet_jax.export(run, "gguf", tmp_path / "m.gguf"),
    )
    llama = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, n_threads_batch=1, verbose=False)
    channel = "final" * (style == "gpt-oss")  # Neither library takes a reply apart.
    for question, answer in TABLE.items():
        ours = Chat(model)
        assert ("".join(ours.reply(question, 20, 0)), ours.finish_reason) == (answer, "end")
        prompt = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True, return_tensors="pt")
        ids = theirs.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert len(ids) < 20 and tokenizer.decode(ids, skip_special_tokens=True) == channel + answer
        [choice] = llama.create_chat_completion(chat(question), max_tokens=20, temperature=0)["choices"]
        assert choice["finish_reason"] == "stop" and choice["message"]["content"].endswith(answer)
        assert choice["message"]["content"].removeprefix("<|channel|>final<|message|>") in (answer, channel + answer)


@pytest.mark.peer
def test_a_generated_task_gets_the_answer_apart_from_its_reasoning(tuned):
    from lm_eval.api.instance import Instance

    from bitnet_jax.inference.harness import HarnessModel

    model = HarnessModel(bitnet_jax.load(tuned(SWITCHED_QWEN3, thought="hm")))
    asked = [(model.apply_chat_template(chat(each)), {"until": ["\n"], "max_gen_toks": 32}) for each in TABLE]
    assert model.generate_until([Instance("generate_until", {}, each, 0) for each in asked]) == [*TABLE.values()]


@pytest.mark.slow
def test_chat_generate_and_rewards_get_the_answer_apart_from_its_reasoning(tuned, tiny, tmp_path, capsys, monkeypatch):
    run, seen = tuned(SWITCHED_QWEN3, thought="hm"), []
    conversation = Chat(bitnet_jax.load(run))
    assert ("".join(conversation.reply("red?", 40, 0)), conversation.reasoning) == ("rose", "hm")
    assert conversation.messages[-1] == {"role": "assistant", "content": "rose", "reasoning_content": "hm"}

    path = write_jsonl(tmp_path / "asked.jsonl", [{"prompt": key, "answer": each} for key, each in TABLE.items()])
    command = ["generate", str(run), "--input", str(path), "--apply-chat-template", "--temperature", "0"]
    capsys.readouterr()
    assert cli.run(command) == 0
    rows = [*map(json.loads, capsys.readouterr().out.splitlines())]
    assert [(row["text"], row["reasoning"]) for row in rows] == [(answer, "hm") for answer in TABLE.values()]
    assert cli.run([*command, "--chat-template-kwargs", NO_THINKING]) == 0 and "hm" not in capsys.readouterr().out
    assert cli.run([*command, "--chat-template-kwargs", '{"typo": 1}']) == 2

    monkeypatch.setattr("jax.clear_caches", lambda: None)

    @bitnet_jax.register_reward
    def watched(answer, record):
        seen.append(answer)
        return answer == record["answer"]

    settings = f"""model.init_from={run} data.train={path} data.validation_fraction=0.25 train.objective=grpo
        grpo.reward=watched grpo.samples=2 grpo.max_new_tokens=32 train.steps=1 model.width=64 model.ffn=128
        model.context=64 optimizer.lr=1e-9"""
    assert bitnet_jax.train(tiny(*settings.split(), name="grpo")).val_loss == -1
    assert seen[0].raw == f"<think>\nhm\n</think>\n\n{seen[0]}"
