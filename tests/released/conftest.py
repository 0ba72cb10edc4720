import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

from bitnet_jax.data import prepare
from tests.released import programs

HERE = Path(__file__).parent


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A fresh copy of what the release stored, as the working directory."""
    shutil.unpack_archive(HERE / "stored.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def same_as_released(stored, monkeypatch):
    """Runs a function of programs.py, and compares its results with the release's.

    Floats may differ by `tolerance` times the array's largest magnitude. All else must be equal.
    """
    # A released run has these settings when it resumes.
    as_begun = {"holdout": "legacy", "packing": "legacy"}
    monkeypatch.setattr(programs, "prepare", lambda data, *x: prepare(dataclasses.replace(data, **as_begun), *x))

    def compare(program, *arguments, tolerance=0.0):
        prefix = ":".join([program.__name__, *arguments, ""])
        with np.load(HERE / "results.npz") as results:
            released = {key.removeprefix(prefix): results[key] for key in results if key.startswith(prefix)}
        current = program(*arguments)
        assert released and current.keys() == released.keys()
        for key, expected in released.items():
            actual = np.asarray(current[key])
            if expected.dtype.kind == "f":
                bound = tolerance * np.abs(expected).max()
                np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=key, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=key, strict=True)

    return compare
