"""Ids of every width and sign are told apart, by masks, by `shift` and in Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from charm_jax import masks, shift
from charm_jax.flax import Segments, attention_fn

# Neighbours that differ are equal in one half, or once one half is hashed into the other.
WIDE = np.array([[2**32, 2**32, 2**33, 0, 0, -1, -1, 2**32 - 1, 2**32 + 5, 5 + 0x1E3779B1, 5]])
UNSIGNED = np.array([[0, 0, 3 * 10**9, 3 * 10**9, 2**31 - 1, 2**31 - 1, 2**31, 2**31]])
KINDS = {
    "int64 that fit uint32": UNSIGNED,
    "uint32": UNSIGNED.astype(np.uint32),
    "negative int32": UNSIGNED.astype(np.int32),
    "int64": WIDE,
    "uint64": WIDE.astype(np.uint64),
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("ids", KINDS.values(), ids=KINDS)
def test_segments_spans_and_shifts(ids, traced):
    length = ids.shape[1]

    def results(ids):
        dense = (mask(ids).to_array(length) for mask in (masks.segments, masks.bidirectional_spans))
        return *dense, shift(np.arange(length)[None], -1, fill=-1, segment_ids=ids)

    with jax.enable_x64(traced and ids.itemsize == 8):
        segments, spans, labels = (
            jax.jit(results)(ids) if traced else jax.jit(lambda: results(ids))()
        )
    same = ids == ids.T
    np.testing.assert_array_equal(segments[0, 0], same)
    np.testing.assert_array_equal(spans[0, 0], np.tri(length, dtype=bool) | same & (ids > 0))
    np.testing.assert_array_equal(
        labels[0], [*np.where(same.diagonal(1), np.arange(1, length), -1), -1]
    )


def test_queries_and_keys_of_different_dtypes():
    signed, unsigned = jnp.int32([[-1, 7]]), jnp.uint32([[2**32 - 1, 7]])
    assert masks.segments((signed, unsigned)).to_array(2)[0, 0].tolist() == [[0, 0], [0, 1]]
    with pytest.raises(ValueError, match="int64 and uint64, which no 64-bit integer holds"):
        masks.segments((WIDE, WIDE.astype(np.uint64)))


def test_flax_keeps_64_bits_over_several_batch_axes():
    x = np.broadcast_to(np.eye(11, dtype=np.float32)[:, None], (2, 2, 11, 1, 11))
    ids = np.broadcast_to(WIDE, (2, 2, 11))
    out = jax.jit(lambda x: attention_fn()(x, x, x, mask=Segments(ids)))(x)
    np.testing.assert_array_equal(out[1, 1, :, 0] > 0, WIDE.T == WIDE)
