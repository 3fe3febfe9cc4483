"""The work of tracing a mask grows as its formula does, however that is nested."""

import functools
import operator
import pickle
import tracemalloc

import cases
import jax
import numpy as np
import pytest
from line_counts import lines_run

from charm_jax import dot_product_attention, masks
from charm_jax.masks import terms
from charm_jax.masks.mask import inputs_of
from charm_jax.masks.static_mask import static_masks

ARRAYS = cases.qkv(8, batch=1)


def uses_itself(count):
    mask = masks.segments(np.arange(8)[None] // 4)
    for i in range(count):
        mask = (mask & masks.window(i)) | (mask & masks.key_ranges(i, 99))
    return mask


def joins_itself_by_and(count):
    mask = masks.causal()
    for i in range(count):
        mask = (mask & masks.window(i + 3)) & (mask & masks.window(None, i))
    return mask


def calls_itself(count):
    function = jax.jit(lambda q, k: q >= k)
    for i in range(count):
        function = jax.jit(lambda q, k, f=function, i=i: f(q, k) & (k != i) | f(q, k) & (q > 2))
    return masks.from_function(function)


def many_ranges(count):
    return functools.reduce(
        operator.or_, (masks.key_ranges(2 * i, 2 * i + 1) for i in range(count))
    )


def many_arrays_from_the_left(count):
    mask = masks.causal()
    for i in range(count):
        mask = masks.prefix_lm(np.array([i])) | mask
    return mask


@pytest.mark.parametrize(
    "make", [uses_itself, joins_itself_by_and, calls_itself, many_ranges, many_arrays_from_the_left]
)
def test_four_times_the_formula_is_at_most_four_times_the_work(make):
    def work(count):
        def attend():
            mask = make(count)
            return dot_product_attention(
                **ARRAYS, mask=mask, mesh=cases.mesh(seq=2), schedule="ring"
            )

        return lines_run(lambda: jax.eval_shape(attend))[0]

    work(1)  # Fills the caches that every call shares.
    assert work(40) < 4 * work(10)


def test_a_thousand_terms_are_traced_planned_and_copied():
    mask, where = many_ranges(1024), np.arange(2046, 2050, dtype=np.int32)[None]
    assert pickle.loads(pickle.dumps(mask)).rule == mask.rule
    jax.eval_shape(lambda: dot_product_attention(**ARRAYS, mask=mask))
    some, _ = mask.rule.token_values(inputs_of(mask, where[:, :1], where)).classify(1, 1)
    assert some.tolist() == [[[True, False, False, False]]]


@pytest.mark.parametrize("join", [operator.or_, lambda a, b: b | a], ids=["left", "right"])
def test_plans_hold_the_blocks_of_a_few_terms_at_a_time(join):
    mask = functools.reduce(join, (masks.window(i + 9, -i) for i in range(100)))
    safe, where = static_masks(mask.rule, 0)[0], np.arange(512, dtype=np.int32).reshape(2, -1)
    tracemalloc.start()
    safe.visible_fraction(where, where)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40 * where.size**2


def test_a_formula_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(terms, "MOST_TERMS", 1000)
    with pytest.raises(ValueError, match="the mask has over 1,000 operations; put what varies"):
        dot_product_attention(**ARRAYS, mask=many_ranges(200))
    step = jax.jit(lambda x: x + 1)
    for _ in range(40):
        step = jax.jit(lambda x, step=step: step(step(x)))
    with pytest.raises(ValueError, match="the function <lambda> has over 1,000 operations"):
        masks.from_function(lambda q, k: step(q) > k)
