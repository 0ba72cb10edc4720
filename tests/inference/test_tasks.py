"""Against lm-evaluation-harness's own `hf` model, on tasks that the tests write."""

import dataclasses
import functools
import json
import random

import pytest

import bitnet_jax
from bitnet_jax import InputError, cli
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.formats.exporting.export import export
from tests.formats.models import bpe, edit_json, random_model
from tests.support import read_rows, sample_text, train_until, untimed_rows

pytestmark = pytest.mark.peer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "write": {"output_type": "generate_until", "generation_kwargs": {"until": ["_", "("], "max_gen_toks": 9}},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "long"},
    "guess": {"output_type": "loglikelihood", "doc_to_target": " 7"},
    "beams": {"output_type": "generate_until", "generation_kwargs": {"until": ["_"], "num_beams": 2}},
    "lost": {"output_type": "generate_until", "dataset_kwargs": {"data_files": {"test": "gone.jsonl"}}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import datasets

    folder, rng, lines = tmp_path_factory.mktemp("tasks"), random.Random(0), sample_text(0).splitlines()
    records = [
        {"question": lines[n], "choices": rng.sample(lines, 3), "label": n % 3, "long": " ".join(lines[: 3 * n + 1])}
        for n in range(7)
    ]
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    reading = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": reading, "test_split": "test"}
    for name, settings in TASKS.items():
        task = {"task": name, **shared, "doc_to_text": "question", "doc_to_target": "question", **settings}
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory, request):
    model, template = random_model(bpe(), weights="float", sub_norms=False, context=128), TEMPLATE
    if getattr(request, "param", None) == "with BOS":
        conventions = Conventions(bpe().eos_id, template_variables={"bos_token": bpe().eos_token})
        model, template = dataclasses.replace(model, conventions=conventions), "{{ bos_token }}" + TEMPLATE
    path = export(model, "hf", tmp_path_factory.mktemp("model") / "hf")
    edit_json(path / "tokenizer_config.json", chat_template=template)
    return path


@pytest.mark.parametrize("exported", ["plain", "with BOS"], indirect=True)
@pytest.mark.parametrize("in_chat", [False, True])
def test_the_answers_are_those_of_the_hf_model(folder, exported, tmp_path, capsys, in_chat):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    names = ["pick", "write"] + ["roll"] * (not in_chat)
    flags = f"--tasks {','.join(names)} --include-path {folder} --limit 6 --json --samples {tmp_path}/samples.jsonl"
    flags += " --apply-chat-template --num-fewshot 1" * in_chat
    assert cli.run(["eval", str(exported), "--precision", "float32", *flags.split()]) == 0
    ours = json.loads(capsys.readouterr().out)
    theirs = lm_eval.simple_evaluate(
        HFLM(str(exported), device="cpu"),
        tasks=names,
        task_manager=TaskManager(include_path=folder, include_defaults=False),
        **{"limit": 6, "apply_chat_template": in_chat, "num_fewshot": int(in_chat)},
    )
    samples = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert len(samples) == 6 * len(names)
    for sample in samples:
        expected = theirs["samples"][sample["task"]][sample["doc_id"]]["filtered_resps"]
        for found, wanted in zip(sample["filtered_resps"], expected, strict=True):
            # transformers drops the space that a SentencePiece text begins with.
            assert found.lstrip() == wanted.lstrip() if isinstance(found, str) else found == pytest.approx(wanted, 1e-5)
    for name in names:
        expected = {key: value for key, value in theirs["results"][name].items() if not isinstance(value, str)}
        assert expected and {key: ours["results"][name][key] for key in expected} == pytest.approx(expected, rel=1e-3)


def requests(kind, *arguments):
    from lm_eval.api.instance import Instance

    return [Instance(kind, {}, each, number) for number, each in enumerate(arguments)]


def test_a_token_that_spans_the_join_is_scored(exported):
    from bitnet_jax.inference.harness import HarnessModel

    model = bitnet_jax.load(exported, precision="float32")
    pairs = [("def __init__(se", "lf"), ("    retur", "n"), ("    retur", "m")]
    assert len(model.tokenizer.encode("def __init__(self")) <= len(model.tokenizer.encode("def __init__(se"))
    found = HarnessModel(model).loglikelihood(requests("loglikelihood", *pairs))
    assert found == model.score(pairs) and all(each.logprob < -1 for each in found)


@pytest.mark.parametrize(
    ("prefix", "trims", "end"), [("end", False, "end"), ("So ", False, "So "), ("So ", True, "So")]
)
def test_a_gen_prefix_is_cut_where_it_ends_and_the_date_is_fixed(exported, prefix, trims, end):
    from bitnet_jax.inference.harness import HarnessModel

    template = "{{ strftime_now('%Y') }} " + TEMPLATE.replace("m.content", "m.content" + " | trim" * trims)
    model = dataclasses.replace(bitnet_jax.load(exported), conventions=Conventions(chat_template=template))
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": prefix}]
    assert HarnessModel(model).apply_chat_template(messages, False) == f"2024 user: q<|endoftext|>assistant: {end}"


def test_each_result_reaches_the_harness_cache_before_the_last_is_done(exported, tmp_path):
    from lm_eval.api.model import CachingLM

    from bitnet_jax.inference.harness import HarnessModel

    def stop(done, total):
        raise KeyboardInterrupt

    model = bitnet_jax.load(exported)
    asked = {
        "loglikelihood": [("a", "b")],
        "loglikelihood_rolling": [("ab",)],
        "generate_until": [("a", {"until": ["_"], "max_gen_toks": 2})],
    }
    for kind, arguments in asked.items():
        cached = CachingLM(HarnessModel(model, stop), str(tmp_path / f"{kind}.db"))
        with pytest.raises(KeyboardInterrupt):
            getattr(cached, kind)(requests(kind, *arguments))
        assert getattr(cached, kind)(requests(kind, *arguments)) == getattr(HarnessModel(model), kind)(
            requests(kind, *arguments)
        )


def test_a_standard_error_is_resampled_without_a_fork(folder, exported, monkeypatch, capsys):
    monkeypatch.delenv("DISABLE_MULTIPROC", raising=False)
    monkeypatch.delattr("os.fork")
    assert cli.run(["eval", str(exported), "--include-path", str(folder), "--tasks", "guess", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["results"]["guess"]["perplexity_stderr,none"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tasks pikc", "no task pikc. Did you mean pi"),
        ("--tasks beams", "num_beams"),
        ("--tasks lost", "Loading lost fails with FileNotFoundError"),
        ("--tasks pick --limit 0", "limit must be"),
        ("--tasks pick notes.txt", "either some files"),
        ("notes.txt", "--include-path has no effect"),
    ],
)
def test_what_cannot_be_scored_is_refused(folder, exported, capsys, flags, message):
    assert cli.run(["eval", str(exported), "--include-path", str(folder), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_runs_tasks_reach_its_metrics_trackers_and_report(folder, tiny, tmp_path, monkeypatch):
    from lm_eval.tasks import TaskManager
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from bitnet_jax.inference.tasks import Tasks

    # Listing the harness's own tasks takes seconds.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", functools.partial(TaskManager, include_defaults=False))
    settings = ["eval.tasks=[pick,roll]", "eval.task_limit=3", "run.trackers=tensorboard"]
    with pytest.raises(InputError, match=r"eval\.tasks: There is no task pick.*BITNET_JAX_TASKS"):
        bitnet_jax.train(tiny(*settings))
    monkeypatch.setenv("BITNET_JAX_TASKS", str(folder))
    bitnet_jax.train(tiny(*settings))
    rows, key = [row for row in read_rows(tmp_path / "run") if "val_loss" in row], "task/roll/bits_per_byte"
    alone = Tasks("roll", limit=3).score(bitnet_jax.load(tmp_path / "run", "last"))["results"]["roll"]
    assert rows[0][key] > rows[-1][key] == pytest.approx(alone["bits_per_byte,none"], rel=1e-6)
    assert "pick: acc_norm" in (tmp_path / "run/report.html").read_text()
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("task/pick/acc")] == [4, 8, 12]

    train_until(8, tiny(*settings, name="stopped"))
    bitnet_jax.train(tiny(*settings, name="stopped"))
    assert untimed_rows(tmp_path / "stopped") == untimed_rows(tmp_path / "run")


def test_a_task_that_fails_costs_no_run(folder, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BITNET_JAX_TASKS", str(folder))
    assert bitnet_jax.train(tiny("eval.tasks=beams")).status == "completed"
    assert "no task scores, and training goes on" in capsys.readouterr().err
