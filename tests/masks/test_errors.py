"""A wrong mask or bias gets an error that names it."""

import jax.numpy as jnp
import numpy as np
import pytest

from charm_jax import dot_product_attention, masks
from charm_jax.flax import attention_fn, rotary

X = np.zeros((2, 8, 2, 4), np.float32)
IDS = np.zeros((2, 8), int)
TABLE = np.ones((2, 2, 2, 4), bool)


def attend(mask=None, **options):
    return dot_product_attention(X, X, X, mask=mask, **options)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda q, k: q.sum() > k, "not elementwise: its reduce_sum"),
        (lambda q, k: (q >= k).all(), "not elementwise: its reduce_and"),
        (lambda q, k: q - q.mean() > k, "not elementwise: its reduce_sum"),
        (lambda q, k: jnp.cumsum(q) > k, "not elementwise"),
        (lambda q, k: jnp.flip(q) > k, "not elementwise: its rev"),
        (lambda q, k: jnp.roll(q, 1) > k, "not elementwise"),
        (lambda q, k: q[:, None] >= k[None], "must be elementwise"),
        (lambda q, k: q[..., None] >= k, r"not elementwise: .*bool\[1\]"),
        (lambda q, k: (q >= k, q < k), "not elementwise"),
        (lambda q, k: q >= k and k > 2, "branches on a traced value; use &"),
        (lambda q, k: IDS[0][q] > k, "to NumPy; use jax.numpy"),
        (lambda b, h, q, k: q >= k, "take 2 arguments"),
        (lambda q, k: q - k, "gives int32; give a bool"),
    ],
)
def test_a_function_that_is_no_mask(function, cause):
    with pytest.raises(ValueError, match=f"from_function: the function <lambda> .*{cause}"):
        masks.from_function(function)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attend(masks.key_ranges(IDS[:, :7], 3)), r"key_ranges' start has shape \(2, 7\)"),
        (lambda: masks.key_ranges(IDS, IDS + 0.5), "key_ranges' stop is float64"),
        (lambda: attend(masks.prefix_lm(IDS[0])), r"prefix_lm's lengths has shape \(8,\)"),
        (lambda: masks.prefix_lm(True), "prefix_lm's lengths is bool"),
        (lambda: masks.window(1.5), "window's left is float64"),
        (lambda: masks.chunks(0), "size is 0"),
        (lambda: masks.bidirectional_spans(IDS > 0), "bidirectional_spans' ids is bool"),
        (
            lambda: attend(masks.from_function(lambda q, k, x: x["a"] > 0, key_data={"a": X})),
            r"from_function's key_data\['a'\] has shape \(2, 8, 2, 4\); give \[batch, keys\]",
        ),
        (lambda: masks.from_function(lambda q, k, x: x > 0, "text"), "query_data is a str"),
        (lambda: masks.from_function(lambda q, k, x: x > 0, IDS + 2**40), "fit 32 bits"),
        (lambda: masks.from_function(IDS), "takes a function, not ndarray"),
        (lambda: masks.block_sparse(TABLE.astype(np.int32), 4), "table is int32; give a bool"),
        (lambda: masks.block_sparse(TABLE.tolist(), 4), "table is a list; give a bool array"),
        (lambda: masks.block_sparse(TABLE[0], 4), r"\(2, 2, 4\); give four axes, \[batch or 1,"),
        (lambda: masks.block_sparse(TABLE, 0), "block_size is 0"),
        (lambda: masks.block_sparse(TABLE, (4, 2, 1)), r"a \(queries, keys\) pair"),
        (lambda: attend(masks.block_sparse(TABLE, 4)), r"\(2, 2, 2, 4\); .* = \(2, 2, 2, 2\)"),
        (lambda: attend(masks.block_sparse(TABLE, (3, 2))), r"blocks\] = \(2, 2, 3, 4\)"),
        (lambda: attend(masks.block_sparse(TABLE, (8, 2))), r"blocks\] = \(2, 2, 1, 4\)"),
        (lambda: attend(masks.block_sparse(TABLE.repeat(2, 1), (4, 2))), r"= \(2, 2, 2, 4\)"),
        (lambda: masks.block_sparse(TABLE, 4).to_array(8), r"blocks\] = \(2, 2, 2, 2\)"),
        (
            lambda: attend(masks.block_sparse(TABLE, (4, 2)), query_offset=1),
            r"\(2, 2, 3, 4\), for 9 query positions \(query_offset included\)",
        ),
        (lambda: masks.causal() & (IDS > 0), "& joins two masks"),
        (lambda: (IDS > 0) | masks.causal(), r"\| joins two masks"),
        (lambda: masks.causal() and masks.causal(), "no truth value"),
        (lambda: attend(lambda q, k: q >= k), "mask is a function; .*from_function"),
        (lambda: attend(bias=masks.causal()), "bias is a Mask; .*bias_from_function"),
        (lambda: attend(masks.chunks(4), query_offset=2**31), "too far for a mask's positions"),
        (lambda: attend(masks.chunks(4), query_offset=jnp.uint32(2**31)), "too far for a mask's"),
        (lambda: attend(alibi_slopes=X[0, 0, :, 0], query_offset=jnp.int32(2**31 - 4)), "ALiBi"),
        (
            lambda: attention_fn(rotary=rotary(), query_offset=jnp.int32(2**31 - 4))(X, X, X),
            "too far for rotary positions",
        ),
        (lambda: attend(bias=np.array([-(2**32)])), "bias holds -4294967296"),
        (lambda: masks.bias_from_function(lambda h, q, k: q > k), "gives bool; give a real"),
        (lambda: masks.bias_from_function(lambda h, q, k: q - k.max()), "not elementwise"),
    ],
)
def test_other_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
