import numpy as np
import pytest
from networks import randn

from fusetune.measure.compare import compare

REFERENCE = randn(4_000_000)


def test_rounding_passes_and_a_small_bias_fails():
    assert compare(REFERENCE * np.float32(1 + 1e-6), REFERENCE, 1e-4).problem is None
    assert "relative error is 3.0e-04" in compare(REFERENCE * 1.0003, REFERENCE, 1e-4).problem


def test_one_wrong_element_fails_although_the_norm_hides_it():
    output = REFERENCE.copy()
    output[-1] += 0.05
    result = compare(output, REFERENCE, 1e-4)
    assert result.error < 1e-4
    assert "1 of its elements" in result.problem


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_non_finite_values_must_match_both_ways(special):
    plain, marked = randn(5), randn(5)
    marked[2] = special
    assert compare(marked, marked, 1e-4).problem is None
    assert compare(plain, marked, 1e-4).problem
    assert compare(marked, plain, 1e-4).problem


def test_integers_must_be_equal_except_where_the_reference_is_tied():
    reference, output = np.array([1, 2, 3]), np.array([1, 2, 4])
    assert compare(output, reference, 0.5).problem
    assert compare(output, reference, 0.5, [np.array([0, 2, 3])]).problem
    assert compare(output, reference, 0.5, [output]).problem is None
