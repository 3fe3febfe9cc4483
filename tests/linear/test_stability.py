"""The XLA form where real models go. The tests of a case share its compilation."""

from dataclasses import replace

import linear_cases
import numpy as np
import pytest
from linear_cases import Case

HALF = Case(1032, 2, "zigzag", documents=3, dtype="bfloat16", sizes=(64, 16))
FULL = replace(HALF, dtype="float32", decay="channel", documents=0)
CASES = pytest.mark.parametrize(
    "case", [HALF, pytest.param(FULL, marks=pytest.mark.slow)], ids=["bfloat16", "by channel"]
)


@CASES
def test_mixed_decays_and_betas(case):
    linear_cases.check(case)


@CASES
@pytest.mark.parametrize("log_decay", [0, -1e-6, -5, -50, -np.inf])
def test_one_decay_throughout(case, log_decay):
    given = linear_cases.arrays(case)
    given["log_decay"][:] = log_decay
    linear_cases.check(case, given)


@CASES
@pytest.mark.parametrize("same_values", [False, True])
@pytest.mark.parametrize("beta", [0, 1e-4, 1, 1.9, 1.99, 2])
def test_a_thousand_equal_keys(case, beta, same_values):
    linear_cases.check_repeated_token(case, beta, same_values)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_stays_in_its_document(bad):
    names = "query", "key", "value", "log_decay", "beta", "d_out"
    linear_cases.check_that_nan_stays_in_its_document(HALF, names, bad)


def test_a_nan_in_the_initial_state_stays_in_the_first_document_and_its_head():
    given = linear_cases.arrays(HALF)
    given["initial_state"][0, 1, 0, 0] = np.nan
    spoiled = np.isnan(linear_cases.run(HALF, given)["out"][0].astype("f")).any(2)
    assert not spoiled[:, 0].any()
    assert (spoiled[:, 1] == (given["segment_ids"][0].cumsum() == 0)).all()
