"""Random inputs of an attention call, and a check of any implementation's results on them."""

from collections.abc import Callable, Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P
from jax.sharding import Mesh, NamedSharding

from charm_cli._base.flags import Shape
from charm_cli.runtime import timing
from charm_cli.runtime.timing import Contender, WrongResult
from charm_jax import layouts, positions, reference
from charm_jax._base.options import window

TOLERANCES = {"float64": 1e-5, "float32": 1e-5, "bfloat16": 2e-2, "float16": 3e-3}
MOST_SCORES = 2**22  # Above this many attention scores, the reference computes only a sample.


def check_error(name: str, error: float, dtype: str) -> None:
    if not error <= TOLERANCES[dtype]:
        raise WrongResult(
            f"{name} is off the float64 reference by {error:.2g},"
            f" where {TOLERANCES[dtype]:g} is allowed"
        )


class Masking(TypedDict):
    is_causal: bool
    local_window_size: tuple[int, int] | None


class AttentionCase:
    """Random inputs of one attention call, with the float64 reference's output and gradients.

    A large case is checked on a sample: some queries of the last batch row and key head. In
    ``sparse_cotangent`` only those queries are non-zero, so the reference still gives the exact
    gradient of every key.
    """

    def __init__(
        self,
        shape: Shape,
        mesh: Mesh,
        shards: int | None = None,
        documents: Sequence[np.ndarray] | None = None,
    ) -> None:
        """``documents`` has the lengths of each row's documents."""
        self.shape, self.mesh = shape, mesh
        self.options: Masking = {
            "is_causal": shape.is_causal,
            "local_window_size": shape.local_window_size,
        }
        self.shards = shards or mesh.shape["seq"]
        batch, length, heads, kv_heads, size = shape[:5]
        self.documents = documents or [np.array([length])] * batch
        self.segments = None
        if documents:
            ids = np.stack([np.arange(len(row), dtype=np.int32).repeat(row) for row in documents])
            self.segments = ids[:, positions(length, shape.layout, self.shards)]
        whole = batch * heads * length * length <= MOST_SCORES
        group = heads // kv_heads
        count = length if whole else min(length, max(4, min(64, MOST_SCORES // (group * length))))
        self.rows = np.linspace(0, length - 1, count).astype(int)
        self.batch, self.kv_heads, self.heads = (
            slice(None if whole else -last, None) for last in (1, 1, group)
        )

        def draw() -> list[Array]:
            keys = jax.random.split(jax.random.key(0), 4)
            query, key, value, d_out = (
                jax.random.normal(rng, (batch, length, n, size), shape.dtype)
                for rng, n in zip(keys, (heads, kv_heads, kv_heads, heads), strict=True)
            )
            chosen = np.zeros((batch, 1, heads, 1), bool)
            chosen[self.batch, :, self.heads] = True
            rows = np.isin(np.arange(length), self.rows)[None, :, None, None]
            return [query, key, value, d_out, jnp.where(jnp.logical_and(chosen, rows), d_out, 0)]

        def sharding(n: int) -> NamedSharding:
            fits = zip((batch, length, n), mesh.shape.items(), strict=True)
            return NamedSharding(mesh, P(*(None if x % size else axis for x, (axis, size) in fits)))

        shardings = [sharding(n) for n in (heads, kv_heads, kv_heads, heads, heads)]
        *self.inputs, self.cotangent, self.sparse_cotangent = jax.jit(
            draw, out_shardings=shardings
        )()
        self._to_host = jax.jit(self._cut, out_shardings=NamedSharding(mesh, P()))
        self.expected = self._reference()

    def flops(self, phase: str) -> float:
        """A pass's FLOPs over the unmasked pairs: two matmuls forward, and five backward."""
        shape = self.shape
        reach = window(shape.is_causal, shape.local_window_size)
        lengths, counts = np.unique(np.concatenate(self.documents), return_counts=True)
        pairs = sum(
            count * layouts.visible_pairs("contiguous", 1, length, length, *reach).item()
            for length, count in zip(lengths.tolist(), counts.tolist(), strict=True)
        )
        return pairs * shape.heads * shape.head_dim * (4 if phase == "forward" else 10)

    def error(self, out: Array, d_query: Array, d_key: Array, d_value: Array) -> float:
        """The worst error of an output, and of its gradients for ``sparse_cotangent``."""
        found = self._sample(out, d_query, d_key, d_value)
        names = ("out", "query", "key", "value")
        return max(reference.error(x, self.expected[n]) for x, n in zip(found, names, strict=True))

    def contenders(self, name: str, attend: Callable[..., Array]) -> list[Contender]:
        """The forward and backward passes of ``attend``, compiled and checked."""
        forward, backward, results = timing.passes(name, attend, self.inputs, self.cotangent)
        return self.checked([forward, backward], results(self.sparse_cotangent))

    def checked(self, contenders: list[Contender], results: Sequence[Array]) -> list[Contender]:
        """Checks ``results``, and gives each contender its error and FLOPs."""
        error = self.error(*results)
        check_error(contenders[0].name, error, self.shape.dtype)
        for contender in contenders:
            contender.stats["error"] = error
            contender.flops = self.flops(contender.phase)
        return contenders

    def _cut(self, *arrays: Array) -> list[Array]:
        by_query, by_key = arrays[:2], arrays[2:]
        return [x[self.batch, :, self.heads][:, self.rows] for x in by_query] + [
            x[self.batch, :, self.kv_heads] for x in by_key
        ]

    def _sample(self, *arrays: Array) -> list[np.ndarray]:
        """Fetches the sampled part of two arrays shaped like the queries and two like the keys."""
        return [np.asarray(x) for x in self._to_host(*arrays)]

    def _reference(self) -> dict[str, np.ndarray]:
        query, key, value = self.inputs
        query, d_out, key, value = self._sample(query, self.cotangent, key, value)
        where = positions(self.shape.length, self.shape.layout, self.shards)
        behind = where[self.rows, None] - where
        left, right = self.shape.local_window_size or (np.inf, np.inf)
        seen = (behind <= left) & (behind >= (0 if self.shape.is_causal else -right))
        if self.segments is not None:
            ids = self.segments[self.batch, None]
            seen = seen & (ids[..., self.rows, None] == ids[..., None, :])
        return reference.attention(query, key, value, d_out, mask=seen)
