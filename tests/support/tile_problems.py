"""Random tiles, and what the float64 reference makes of them."""

import functools
from dataclasses import dataclass, field

import drawn_masks
import jax
import jax.numpy as jnp
import numpy as np

from charm_jax import masks, reference
from charm_jax.kernels import dropout
from charm_jax.kernels.interface import (
    Cotangent,
    Gradients,
    KernelConfig,
    Partial,
    TileArrays,
    Tokens,
)
from charm_jax.masks.mask import broadcast_to_call

# Weights are rounded to the inputs' dtype before their second product: 2^-9 or 2^-12 each.
TOLERANCE = {"bfloat16": 6e-3, "float16": 8e-4}


@dataclass(frozen=True)
class KnownConfig(KernelConfig):
    """They carry their problem, from which the reference's mask is written out."""

    problem: "Problem" = field(default=None, compare=False)


@dataclass(frozen=True)
class Problem:
    queries: int = 128
    keys: int = 256
    batch: int = 1
    heads: int = 1
    key_heads: int = 1
    head_size: int = 64
    value_size: int | None = None
    dtype: str = "bfloat16"
    order: str = "natural"
    offset: int = 0  # of the queries' positions
    scale: float | None = None
    left: int | None = None
    right: int | None = None
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    segments: bool = False
    valid: bool = False
    alibi: bool = False
    carry: bool = False
    mask: str | None = None  # one of `drawn_masks.KINDS`

    @property
    def config(self):
        scale = self.head_size**-0.5 if self.scale is None else self.scale
        mask = masks.window(self.left, self.right)
        if self.segments:
            mask &= masks.segments(0)
        if self.mask:
            mask &= self.drawn.mask
        return KnownConfig(scale, mask.rule, self.soft_cap, self.dropout_rate, problem=self)

    @functools.cached_property
    def drawn(self):
        """Its positions must be the same for every seed, so the order can't be "shuffled"."""
        sides = (self.queries, self.offset), (self.keys, 0)
        where = (np.repeat(self.places(n)[None] + start, self.batch, 0) for n, start in sides)
        return drawn_masks.every_kind(np.random.default_rng(0), *where)[self.mask]

    def arrays(self, seed=0):
        """A tile, the partial and the gradients so far, and the cotangents of out and lse."""
        random = np.random.default_rng(seed)
        value_size = self.value_size or self.head_size
        rows = (self.batch, self.queries, self.heads)
        columns = (self.batch, self.keys, self.key_heads)
        statistic = (self.batch, self.heads, self.queries)
        shapes = [(*rows, self.head_size), (*columns, self.head_size), (*columns, value_size)]

        def normal(shape, dtype="float32"):
            return random.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))

        tile = TileArrays(
            *(normal(shape, self.dtype) for shape in shapes),
            self.tokens(random, self.queries, self.offset, statistic),
            self.tokens(random, self.keys, 0, (self.keys,)),
            random.uniform(0.01, 0.1, self.heads).astype(np.float32) if self.alibi else None,
        )
        if self.mask:
            mask = jax.device_get(
                broadcast_to_call(self.drawn.mask, self.batch, self.queries, self.keys)
            )
            tile = tile._replace(
                queries=tile.queries._replace(data=tile.queries.data + mask.query_data),
                keys=tile.keys._replace(data=tile.keys.data + mask.key_data),
                row_data=mask.row_data,
                tables=mask.tables,
            )
        partial, sums = None, Gradients()
        if self.carry:
            lse = np.where(random.random(statistic) < 0.2, -np.inf, 4 + normal(statistic))
            out = 0.2 * normal((*rows, value_size)) * np.isfinite(lse).swapaxes(1, 2)[..., None]
            partial = Partial(out, lse)
            sums = Gradients(*(0.1 * normal(shape) for shape in shapes))
        return tile, partial, sums, normal((*rows, value_size), self.dtype), normal(statistic)

    def places(self, length):
        slots = np.arange(length, dtype=np.int32)
        return {
            "natural": slots,
            "zigzag": np.where(slots < length // 2, slots, slots + 2 * length),
            "striped": 4 * slots,
        }[self.order]

    def tokens(self, random, length, offset, noise_shape):
        slots = np.arange(length, dtype=np.int32)
        shuffled = random.permutation(slots)
        places = shuffled if self.order == "shuffled" else self.places(length)
        cuts = np.array([[0.5, 0.8], [0.1, 0.6]])[np.arange(self.batch) % 2] * self.keys
        segments = (places[None, :, None] + offset >= cuts[:, None]).sum(-1, dtype=np.int32) - 1
        lengths = length - 9 - length // 2 * (np.arange(self.batch)[:, None] % 2)
        return Tokens(
            places[None] + np.int32(offset),
            (segments,) if self.segments else (),
            (slots < lengths) & (slots != 3) if self.valid else None,
            random.integers(0, 2**32, noise_shape, np.uint32) if self.dropout_rate else None,
        )


def solve(tile, config, partial, sums, d_out, d_lse):
    """The merged partial, the cotangent that the backward takes, and the summed gradients."""
    arguments = as_arguments(tile, config)
    if partial is not None:
        arguments = with_carry(arguments, partial)
    results = reference.attention(d_out=d_out, d_residual=d_lse.swapaxes(1, 2), **arguments)
    out, lse = results["out"], results["residual"].swapaxes(1, 2)
    delta = (np.asarray(d_out, np.float64) * out).sum(-1).swapaxes(1, 2) - d_lse
    gradients = [
        results[name][:, : x.shape[1]] + (0 if so_far is None else np.asarray(so_far))
        for name, x, so_far in zip(("query", "key", "value"), tile, sums, strict=False)
    ]
    cotangent = Cotangent(d_out, lse.astype(np.float32), delta.astype(np.float32))
    return Partial(out, lse), cotangent, Gradients(*gradients)


def as_arguments(tile, config):
    """The reference's tokens are in natural order, so positions reach it as a mask and a bias."""
    queries, keys = tile.queries, tile.keys
    ahead = keys.positions[:, None, None, :].astype(np.int64) - queries.positions[:, None, :, None]
    (batch, rows, heads, _), columns = tile.query.shape, tile.key.shape[1]
    mask = np.ones((batch, heads, rows, columns), bool)
    bias, boost = np.zeros(mask.shape), np.ones(mask.shape)
    problem = config.problem
    if problem.left is not None:
        mask &= ahead >= -problem.left
    if problem.right is not None:
        mask &= ahead <= problem.right
    if problem.segments:
        mask &= queries.data[0][:, None, :, None] == keys.data[0][:, None, None, :]
    if problem.mask:
        mask &= problem.drawn.dense
    if queries.valid is not None:
        mask &= queries.valid[:, None, :, None]
    if keys.valid is not None:
        mask &= keys.valid[:, None, None, :]
    if tile.slopes is not None:
        bias -= tile.slopes[:, None, None] * np.abs(ahead)
    if config.dropout_rate:
        kept = dropout.keep(queries.noise[..., None], keys.noise, config.dropout_rate)
        boost = np.asarray(kept) / (1 - config.dropout_rate)
    return {
        "query": tile.query,
        "key": tile.key,
        "value": tile.value,
        "scale": config.scale,
        "logits_soft_cap": config.soft_cap,
        "mask": mask,
        "bias": bias,
        "dropout_scale": boost,
    }


def with_carry(arguments, partial):
    """A carry is one more key for each query and head, which no other sees: zero, with the
    carry's log-sum-exp as its bias and the carry's output as its value."""
    batch, rows, heads, size = arguments["query"].shape
    key_heads = arguments["key"].shape[2]
    group = heads // key_heads
    value = partial.out.reshape(batch, rows, key_heads, group, -1).swapaxes(2, 3)
    own = group * np.arange(rows) + np.arange(heads)[:, None] % group  # [N, T]
    mask = (own[..., None] == np.arange(rows * group)) & np.isfinite(partial.lse)[..., None]
    more = {
        "key": (1, np.zeros((batch, rows * group, key_heads, size))),
        "value": (1, value.reshape(batch, rows * group, key_heads, -1)),
        "mask": (3, mask),
        "bias": (3, np.where(mask, partial.lse[..., None], 0)),
        "dropout_scale": (3, np.ones(mask.shape)),
    }
    return arguments | {
        name: np.concatenate([np.asarray(arguments[name], x.dtype), x], axis)
        for name, (axis, x) in more.items()
    }


def assert_close(actual, expected, dtype):
    """Each array's worst error is small beside its largest entry; a residual's is float32's."""
    for name, x, y in zip(expected._fields, actual, expected, strict=True):
        if y is None:
            assert x is None
            continue
        assert (x.shape, x.dtype) == (y.shape, np.float32)
        limit = 2e-5 if name == "lse" else TOLERANCE[dtype] * np.abs(y).max()
        np.testing.assert_allclose(x, y, rtol=0, atol=limit, err_msg=name, equal_nan=False)


def check(kernel, problem, arrays=None):
    """Holds both passes to the reference."""
    tile, carry, sums, *upstream = arrays or problem.arrays()
    partial, cotangent, gradients = solve(tile, problem.config, carry, sums, *upstream)
    assert_close(kernel.forward(tile, problem.config, carry), partial, problem.dtype)
    assert_close(kernel.backward(tile, problem.config, cotangent, sums), gradients, problem.dtype)


def both_passes(kernel, problem, sharding=None):
    """A function that runs the forward and the backward, and its arguments' types."""
    tile, partial, sums, d_out, d_lse = problem.arrays()

    def run(tile, partial, cotangent, sums):
        config = problem.config
        return kernel.forward(tile, config, partial), kernel.backward(tile, config, cotangent, sums)

    arguments = (tile, partial, Cotangent(d_out, d_lse, d_lse), sums)
    return run, jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )


EVERY_FEATURE = {
    "left": 150,
    "right": 10,
    "soft_cap": 2.0,
    "dropout_rate": 0.25,
    "segments": True,
    "valid": True,
    "alibi": True,
    "carry": True,
}
