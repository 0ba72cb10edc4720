"""A run resumes from its step alone, so the same data and seed must give the batches that release 0.1.0 gave."""

import pytest

from tests.released import programs

pytestmark = pytest.mark.core


@pytest.mark.parametrize("name", programs.ORDERS)
def test_training_batches_come_in_the_released_order(same_as_released, name):
    same_as_released(programs.training_order, name)


def test_evaluation_batches_have_the_released_rows_and_masks(same_as_released):
    same_as_released(programs.evaluation_order)
