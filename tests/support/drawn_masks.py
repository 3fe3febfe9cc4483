"""Masks beside the dense arrays that they stand for, which are written out here in NumPy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from charm_jax import masks


class Ruled(NamedTuple):
    mask: masks.Mask
    dense: np.ndarray  # [B, N or 1, T, S]

    def __and__(self, other):
        return Ruled(self.mask & other.mask, self.dense & other.dense)

    def __or__(self, other):
        return Ruled(self.mask | other.mask, self.dense | other.dense)


def every_kind(rng, rows, columns):
    """By name. `rows` and `columns` are positions, [B, T] and [B, S]."""
    q, k = rows[:, :, None].astype(np.int64), columns[:, None, :].astype(np.int64)
    (batch, queries, _), keys = q.shape, k.shape[2]
    top = int(k.max()) + 1
    size, reach, sinks = (int(rng.integers(2, top // n + 3)) for n in (3, 4, 8))
    start = np.sort(rng.integers(-2, top, (batch, queries)))
    stop = start + rng.integers(0, top // 2 + 2, (batch, queries))
    lengths = rng.integers(0, top, batch)
    cuts = np.sort(rng.integers(0, top, (batch, 1, 5)))
    q_part, k_part = ((x[..., None] >= cuts).sum(-1) for x in (rows, columns))
    q_span, k_span = q_part * (q_part % 2), k_part * (k_part % 2)
    q_time, k_time = (rng.random(x.shape, np.float32) + x // 8 for x in (rows, columns))
    q_time, k_time = q_time.astype(np.float32), k_time.astype(np.float32)
    kept, table = rng.random((batch, keys)) < 0.8, rng.random(7) < 0.7

    def neighbours(q, k):
        return (abs(q // size - k // size) <= 1) & (abs(q % size - k % size) <= reach // 2)

    def dilated(q, k):
        return ((q - k) % 3 == 0) & ((q - k) * (q - k) < 9 * reach**2)

    def near_in_time(q, k, q_time, of_keys):
        return (abs(q_time - of_keys["time"]) < 1.5) & of_keys["kept"]

    def every_operation(q, k, q_data, k_data, xp=jnp):
        """All that a GPU kernel does for a pair."""
        (q_time, q_small, q_flag), (k_time, k_small, k_flag) = q_data, k_data
        gap, late = q - k, q_time - k_time
        bits = ((gap << 2 >> 1) ^ (q & k) | ~gap) // 3 % 5
        size = xp.maximum(xp.minimum(xp.square(gap), -gap * xp.sign(gap) + 9), abs(gap))
        near = xp.where(gap > 2, late * 0.5 + 1, -xp.square(late)) < xp.maximum(abs(late), 0.25)
        wide = xp.minimum(late, gap.astype("float32")).astype("int32") != (gap >= 0).astype("int32")
        odd = (bits.astype(bool) ^ near) == (size <= 40)
        return xp.where(q_flag != k_flag, odd, ~wide | (q_small < k_small))

    q_data, k_data = (
        (time, (8 * time).astype(np.int8), time % 1 < 0.5) for time in (q_time, k_time)
    )
    spread = [x[:, :, None] for x in q_data], [x[:, None] for x in k_data]

    found = {
        "every operation": (
            masks.from_function(every_operation, q_data, k_data),
            every_operation(q, k, *spread, xp=np),
        ),
        "key ranges": (
            masks.key_ranges(start, stop),
            (k >= start[..., None]) & (k < stop[..., None]),
        ),
        "prefix": (masks.prefix_lm(lengths), (k <= q) | (k < lengths[:, None, None])),
        "fixed prefix": (masks.prefix_lm(size), (k <= q) | (k < size)),
        "traced window": (
            masks.window(lengths, 1),
            (q - k <= lengths[:, None, None]) & (k - q <= 1),
        ),
        "chunks": (masks.chunks(size), q // size == k // size),
        "block causal": (masks.block_causal(size), q // size >= k // size),
        "spans": (
            masks.bidirectional_spans((q_span, k_span)),
            (k <= q) | ((q_span[:, :, None] == k_span[:, None]) & (q_span[:, :, None] > 0)),
        ),
        "segments": (masks.segments((q_part, k_part)), q_part[:, :, None] == k_part[:, None]),
        "sinks and a window": (
            masks.causal() & (masks.window(reach) | masks.key_ranges(0, sinks)),
            (k <= q) & ((q - k <= reach) | ((k >= 0) & (k < sinks))),
        ),
        "neighbourhood": (masks.from_function(neighbours), neighbours(q, k)),
        "dilated": (masks.from_function(dilated), dilated(q, k)),
        "data": (
            masks.from_function(near_in_time, q_time, {"time": k_time, "kept": kept}),
            near_in_time(
                q, k, q_time[:, :, None], {"time": k_time[:, None], "kept": kept[:, None]}
            ),
        ),
        "tables": (
            masks.from_function(
                lambda q, k: (
                    jnp.asarray(table)[k % 7]
                    | (jnp.searchsorted(cuts[0, 0], q) == jnp.searchsorted(cuts[0, 0], k))
                )
            ),
            table[k % 7] | (np.searchsorted(cuts[0, 0], q) == np.searchsorted(cuts[0, 0], k)),
        ),
    }
    shape = (batch, queries, keys)
    return {name: Ruled(m, np.broadcast_to(x, shape)[:, None]) for name, (m, x) in found.items()}


KINDS = tuple(every_kind(np.random.default_rng(0), *[np.arange(8)[None]] * 2))


def draw(rng, rows, columns):
    """One of every kind, or two joined."""
    kinds = every_kind(rng, rows, columns)
    a, b = (kinds[KINDS[i]] for i in rng.integers(len(KINDS), size=2))
    return (a, a & b, a | b)[rng.integers(3)]


def block_sparse(table, block_size, rows, columns):
    """A query at a position that the table has no row for sees nothing."""
    height, width = np.broadcast_to(block_size, 2)
    table_of = np.broadcast_to(table, (len(rows), *table.shape[1:]))
    dense = np.zeros((len(rows), table.shape[1], rows.shape[1], columns.shape[1]), bool)
    for example, query in np.ndindex(rows.shape):
        if 0 <= (row := rows[example, query] // height) < table.shape[2]:
            dense[example, :, query] = table_of[example, :, row][:, columns[example] // width]
    return Ruled(masks.block_sparse(table, block_size), dense)


def draw_table(rng, heads, rows, columns, sizes):
    """A block-sparse mask with a row for every query and key, in blocks of some of the `sizes`."""
    batch, keys = columns.shape
    height, width = (int(size) for size in rng.choice(sizes, 2))
    leading = [size if rng.random() < 0.7 else 1 for size in (batch, heads)]
    reach = max(keys, int(rows.max()) + 1)
    table = rng.random((*leading, -(-reach // height), -(-keys // width))) < 0.5
    return block_sparse(table, (height, width), rows, columns)


def natural(batch, queries, keys, offset=0):
    rows = np.arange(queries) + np.reshape(offset, (-1, 1))
    return np.broadcast_to(rows, (batch, queries)), np.broadcast_to(np.arange(keys), (batch, keys))


class Relative(NamedTuple):
    """A bias of `table[head, key position - query position]`, cut off at the table's ends."""

    table: np.ndarray

    @staticmethod
    def function(table):
        half = table.shape[1] // 2
        return masks.bias_from_function(
            lambda head, q, k: table[head, jnp.clip(k - q, -half, half) + half]
        )

    def index(self, rows, columns):
        heads, half = len(self.table), self.table.shape[1] // 2
        ahead = columns[:, None, None, :] - rows[:, None, :, None]
        return np.arange(heads)[:, None, None], ahead.clip(-half, half) + half

    def gradient(self, rows, columns, of_dense):
        total = np.zeros(self.table.shape)
        np.add.at(total, tuple(np.broadcast_arrays(*self.index(rows, columns))), of_dense)
        return total
