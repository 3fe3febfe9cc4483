"""Random inputs of one decoding step, and a check of any implementation's output on them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P
from jax.sharding import Mesh, NamedSharding

from charm_cli._base.flags import Shape
from charm_cli.baselines.attention_case import check_error
from charm_cli.runtime import timing
from charm_cli.runtime.timing import Contender
from charm_jax import reference

MOST_ROWS = 4  # The batch rows that are checked, each on another key head.

# (query [B, 1, N, H], key, value, the query's position [B]) -> output
Step = Callable[[Array, Array, Array, Array], Array]


class DecodingCase:
    """One query a row against a cache of ``shape.length`` slots.

    The cache is full, unless ``ragged``: then each row has its own length, and NaN past it.
    """

    def __init__(self, shape: Shape, mesh: Mesh, ragged: bool = False) -> None:
        self.shape = shape
        batch, slots, heads, kv_heads, size = shape[:5]
        lengths = np.linspace(slots // 100 + 1 if ragged else slots, slots, batch).astype(np.int32)
        self.bytes_read = 2 * int(lengths.sum()) * kv_heads * size * jnp.dtype(shape.dtype).itemsize
        self.rows = np.linspace(0, batch - 1, min(batch, MOST_ROWS)).astype(int)
        self.kv_heads = np.linspace(kv_heads - 1, 0, len(self.rows)).astype(int)

        def draw(lengths: Array) -> tuple[list[Array], list[Array]]:
            first, *others = jax.random.split(jax.random.key(0), 3)
            query = jax.random.normal(first, (batch, 1, heads, size), shape.dtype)
            cache = [
                jax.random.normal(rng, (batch, slots, kv_heads, size), shape.dtype)
                for rng in others
            ]
            used = (jnp.arange(slots) < lengths[:, None])[:, :, None, None]
            inputs = [query, *(jnp.where(used, x, jnp.nan) for x in cache), lengths - 1]
            return inputs, [x[self.rows, :, self.kv_heads][:, :, None] for x in cache]

        self.inputs, sample = jax.jit(draw, out_shardings=NamedSharding(mesh, P()))(lengths)
        self.expected = reference.attention(
            self._sample(self.inputs[0]), *sample, key_value_seq_lengths=lengths[self.rows]
        )["out"]

    def contender(self, name: str, step: Step) -> Contender:
        """``step``, compiled and checked against the reference."""
        compiled, stats = timing.compile_timed(step, *self.inputs)
        out = np.asarray(compiled(*self.inputs), np.float64)
        finite = np.isfinite(out).all()
        error = reference.error(self._sample(out), self.expected) if finite else np.inf
        check_error(name, error, self.shape.dtype)
        return Contender(
            name,
            "decode",
            lambda: compiled(*self.inputs),
            stats | {"error": error},
            bytes_moved=self.bytes_read,
        )

    def _sample(self, x: Array | np.ndarray) -> np.ndarray:
        """The checked rows and heads of an array shaped like the queries."""
        grouped = np.asarray(x).reshape(self.shape.batch, self.shape.kv_heads, 1, -1, x.shape[3])
        return grouped[self.rows, self.kv_heads]


def memory_copy(mesh: Mesh, size: int) -> Contender:
    """A contender that reads and writes ``size`` bytes, to measure the memory's bandwidth."""
    fill = jax.jit(
        lambda: jax.random.bits(jax.random.key(0), (size // 4,), jnp.uint32),
        out_shardings=NamedSharding(mesh, P()),
    )
    words = fill()
    compiled, _ = timing.compile_timed(jnp.invert, words)
    return Contender("copy", "memory", lambda: compiled(words), bytes_moved=2 * size)
