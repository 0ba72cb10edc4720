"""The objective of docs/objectives.md, and others that a user might register."""

import json
import re
import runpy

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.core.objectives import OBJECTIVES
from tests import reference
from tests.support import ROOT, as_both, read_rows, train_until

[SIMPO] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/objectives.md").read_text("utf-8"), re.DOTALL)
PAIRS = [{"prompt": f"{who} sees", "chosen": " fish", "rejected": " the sun."} for who in ("a dog", "we", "I", "you")]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(OBJECTIVES, "_all", dict(OBJECTIVES._all))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["train.accumulate=2", pytest.param("lora.rank=2 optimizer.lr=1e-2", marks=pytest.mark.release)]
)
def test_simpo_trains_resumes_validates_and_loads_without_its_code(tiny, finished_run, tmp_path, kind):
    assert len(SIMPO.splitlines()) < 40
    (plugin := tmp_path / "simpo.py").write_text(SIMPO)
    runpy.run_path(str(plugin))
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    settings = (
        f"model.init_from={finished_run.run_dir}",
        "train.objective=simpo",
        "model.context=48",
        *as_both(data),
        *kind.split(),
    )
    whole = bitnet_jax.train(tiny(*settings, name="whole"))
    train_until(6, tiny(*settings))
    assert bitnet_jax.train(tiny(*settings)).weights_sha256 == whole.weights_sha256

    del OBJECTIVES._all["simpo"]
    model, rows = bitnet_jax.load(whole.run_dir, "last", precision="float32"), read_rows(whole.run_dir)

    def mean_logprob(prompt, answer):
        eos, encode = model.tokenizer.eos_id, model.tokenizer.encode
        ids, count = [*encode(prompt + answer), eos], len(encode(answer)) + 1
        return reference.log_softmax(model.logits(ids[:-1]))[np.arange(len(ids) - 1), ids[1:]][-count:].mean()

    margins = np.array(
        [2 * (mean_logprob(p, chosen) - mean_logprob(p, rejected)) for p, chosen, rejected in map(dict.values, PAIRS)]
    )
    assert rows[-1]["val_loss"] == pytest.approx(np.logaddexp(0, 0.5 - margins).mean(), rel=2e-3)
    assert rows[-1]["val_loss"] < 0.7 * rows[0]["val_loss"] and rows[-1]["val_target_met"] == (margins > 0.5).mean()
    assert rows[-2]["margin"] > rows[1]["margin"]
    assert all(f">{key}<" in (whole.run_dir / "report.html").read_text("utf-8") for key in ("margin", "val_target_met"))


def test_what_is_no_objective_and_a_metric_with_a_taken_name_are_refused(tiny):
    @bitnet_jax.register_objective
    def plain_function():
        pass

    @bitnet_jax.register_objective
    class OwnLoss(bitnet_jax.Objective):
        def loss(self, *inputs):
            return super().loss(*inputs)[0], {"grad_norm": 1}

    with pytest.raises(InputError, match=r"subclass of bitnet_jax\.Objective"):
        bitnet_jax.train(tiny("train.objective=plain_function"))
    with pytest.raises(InputError, match="the metric grad_norm"):
        bitnet_jax.train(tiny("train.objective=own_loss"))
    with pytest.raises(InputError, match="one of next_token, dpo, grpo"):
        bitnet_jax.train(tiny("train.objective=simpo"))
