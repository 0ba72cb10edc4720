import pytest

from experiments.soak import soak


@pytest.mark.release
def test_killed_runs_end_bit_identical(tmp_path):
    report = soak(kills=2, seed=0, overrides=["train.steps=30"], scratch=tmp_path)
    assert [trial["identical"] for trial in report["trials"]] == [True] * 2
