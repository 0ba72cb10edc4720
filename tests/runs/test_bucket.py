import json
import os
import subprocess
import sys

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem

from bitnet_jax.runs.manifest import CheckpointFolder
from bitnet_jax.system import storage
from tests.runs.bucket_server import serve_bucket
from tests.support import ROOT, finish, free_port, launch, read_summary, tiny_overrides, untimed_rows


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


@pytest.mark.release
def test_hosts_share_one_token_cache_in_a_bucket(finished_run, text_file, tmp_path):
    def host(index):
        joining = f"distributed.coordinator=127.0.0.1:{port} distributed.processes=2 distributed.process_id={index}"
        overrides = [*tiny_overrides(text_file, tmp_path / "run"), "data.cache_dir=gs://bucket/cache", "mesh.data=2"]
        return launch(
            [*overrides, *joining.split()], env=environment | {"BITNET_JAX_CACHE": str(tmp_path / str(index))}
        )

    port = free_port()
    with serve_bucket(tmp_path) as (objects, environment):
        for process in [host(0), host(1)]:
            finish(process)
    assert any(name.endswith("train-0/c/0") for name in objects) and not any((tmp_path / "1").glob("**/train-0"))
    assert read_summary(tmp_path / "run")["val_loss"] == pytest.approx(finished_run.val_loss, rel=1e-3)


class FolderAsBucket(DirFileSystem):
    """As in a hierarchical namespace, a folder outlives its files. As in gcsfs 2025.3.0, `find` goes by prefix."""

    def _join(self, path):
        return super()._join(path.removeprefix("gs://"))

    def find(self, path):
        return [name for name in super().find("bucket") if name.startswith(path.removeprefix("gs://"))]

    def pipe_file(self, path, content):
        self.makedirs(path.rpartition("/")[0], exist_ok=True)
        super().pipe_file(path, content)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_bucket", lambda: FolderAsBucket(str(tmp_path), fsspec.filesystem("file")))
    return storage.Location("gs://bucket")


@pytest.mark.parametrize("own", [[], ["hf"], ["hf/config.json", "hf/tokenizer/model"]])
def test_removing_leaves_names_that_only_start_the_same(bucket, own):
    others = ["hf-latent/config.json", "hf.zip"]
    for name in (*own, *others):
        (bucket / name).write(b"")
    assert (bucket / "hf").files() == [name.removeprefix("hf/") for name in own if "/" in name]
    (bucket / "hf").remove()
    assert bucket.files() == others


def test_a_hierarchical_namespaces_empty_folders_neither_count_nor_block(bucket, tmp_path):
    checkpoints = CheckpointFolder(bucket)
    checkpoints.begin(4)
    (checkpoints.folder(4) / "weights/d/0").write(b"")
    checkpoints.discard_unfinished()
    assert not any((tmp_path / "bucket").iterdir())

    (tmp_path / "bucket/8/weights/d").mkdir(parents=True)  # as release 0.1.0 left it
    assert checkpoints.steps() == []
    checkpoints.begin(8)
    assert not (tmp_path / "bucket/8").exists()
