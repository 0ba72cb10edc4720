import json
import os
import subprocess
import sys

import pytest

from tests.runs.bucket_server import serve_bucket
from tests.support import ROOT, finish, launch, tiny_overrides, untimed_rows


@pytest.mark.slow
@pytest.mark.core
def test_a_run_lives_in_a_bucket(finished_run, text_file, tmp_path):
    overrides = tiny_overrides(text_file, "gs://bucket/my/run")
    with serve_bucket(tmp_path) as (objects, environment):
        finish(launch(overrides, env=environment))
        largest = max((name for name in objects if "checkpoints/12/" in name), key=lambda name: len(objects[name][0]))
        del objects[largest]
        errors = finish(launch(overrides, env=environment))
        command = [sys.executable, "-m", "bitnet_jax", "generate", "gs://bucket/my/run", "--seed", "0"]
        generated = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True)
    assert "Checkpoint 12 is damaged" in errors and "Resuming at step 8" in errors
    assert generated.returncode == 0 and generated.stdout.strip()
    assert json.loads(objects["my/run/summary.json"][0])["weights_sha256"] == finished_run.weights_sha256
    assert {name.split("/")[3] for name in objects if name.count("/") > 3} == {"8", "12", "12.damaged"}
    assert "my/run/lease.json" not in objects
    (tmp_path / "metrics.jsonl").write_bytes(objects["my/run/metrics.jsonl"][0])
    assert untimed_rows(tmp_path) == untimed_rows(finished_run.run_dir)
