import shutil
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent


@pytest.fixture
def suffix():
    """Of the archive and the results: none for release 0.1.0, and "-2" for commit 3888c20."""
    return ""


@pytest.fixture
def stored(suffix, tmp_path, monkeypatch):
    """A fresh copy of what the release stored, as the working directory."""
    shutil.unpack_archive(HERE / f"stored{suffix}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def same_as_released(stored, suffix):
    """Runs a program, and compares its results with the release's.

    Floats may differ by `tolerance` times the array's largest magnitude. All else must be equal.
    """

    def compare(program, *arguments, tolerance=0.0):
        prefix = ":".join([program.__name__, *arguments, ""])
        with np.load(HERE / f"results{suffix}.npz") as results:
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
