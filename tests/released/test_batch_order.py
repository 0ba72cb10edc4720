"""A run resumes from its step alone, so the same data and seed must give the batches that release 0.1.0 gave."""

import pytest

from tests.released import internals

pytestmark = pytest.mark.core


@pytest.mark.parametrize("name", internals.ORDERS)
def test_training_batches_come_in_the_released_order(same_as_released, name):
    same_as_released(internals.training_order, name)


def test_evaluation_batches_have_the_released_rows_and_masks(same_as_released):
    same_as_released(internals.evaluation_order)
