"""A run resumes from its step alone, so the same data and seed must give the batches that release 0.1.0 gave."""

import dataclasses

import pytest

from bitnet_jax.data import prepare
from tests.released import programs

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True)
def released_split(monkeypatch):
    """As a released run has when it resumes."""
    monkeypatch.setattr(programs, "prepare", lambda data, *x: prepare(dataclasses.replace(data, holdout="legacy"), *x))


@pytest.mark.parametrize("name", programs.ORDERS)
def test_training_batches_come_in_the_released_order(same_as_released, name):
    same_as_released(programs.training_order, name)


def test_evaluation_batches_have_the_released_rows_and_masks(same_as_released):
    same_as_released(programs.evaluation_order)
