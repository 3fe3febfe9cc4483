"""Random tiles, and their attention and gradients in float64 NumPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from charm_jax.kernels import dropout
from charm_jax.kernels.interface import Cotangent, Gradients, Partial, Rules, Tile, Tokens

# Weights are rounded to the inputs' dtype before their second product: 2^-9 or 2^-12 each.
TOLERANCE = {"bfloat16": 6e-3, "float16": 8e-4}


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

    @property
    def rules(self):
        scale = self.head_size**-0.5 if self.scale is None else self.scale
        return Rules(scale, self.left, self.right, self.soft_cap, self.dropout_rate)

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

        tile = Tile(
            *(normal(shape, self.dtype) for shape in shapes),
            self.tokens(random, self.queries, self.offset, statistic),
            self.tokens(random, self.keys, 0, (self.keys,)),
            random.uniform(0.01, 0.1, self.heads).astype(np.float32) if self.alibi else None,
        )
        partial, sums = None, Gradients()
        if self.carry:
            lse = np.where(random.random(statistic) < 0.2, -np.inf, 4 + normal(statistic))
            out = 0.2 * normal((*rows, value_size)) * np.isfinite(lse).swapaxes(1, 2)[..., None]
            partial = Partial(out, lse)
            sums = Gradients(*(0.1 * normal(shape) for shape in shapes))
        return tile, partial, sums, normal((*rows, value_size), self.dtype), normal(statistic)

    def tokens(self, random, length, offset, noise_shape):
        slots = np.arange(length, dtype=np.int32)
        places = {
            "natural": slots,
            "zigzag": np.where(slots < length // 2, slots, slots + 2 * length),
            "striped": 4 * slots,
            "shuffled": random.permutation(slots),
        }[self.order]
        cuts = np.array([[0.5, 0.8], [0.1, 0.6]])[np.arange(self.batch) % 2] * self.keys
        segments = (places[None, :, None] + offset >= cuts[:, None]).sum(-1, dtype=np.int32) - 1
        lengths = length - 9 - length // 2 * (np.arange(self.batch)[:, None] % 2)
        return Tokens(
            places[None] + np.int32(offset),
            segments if self.segments else None,
            (slots < lengths) & (slots != 3) if self.valid else None,
            random.integers(0, 2**32, noise_shape, np.uint32) if self.dropout_rate else None,
        )


def reference(tile, rules, partial, sums, d_out, d_lse):
    """The merged partial, the cotangent that the backward takes, and the summed gradients."""
    group = tile.query.shape[2] // tile.key.shape[2]
    q, k, v, g = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (*tile[:3], d_out))
    k, v = np.repeat(k, group, 1), np.repeat(v, group, 1)
    queries, keys = tile.queries, tile.keys
    ahead = keys.positions[:, None, None, :].astype(np.int64) - queries.positions[:, None, :, None]

    logits, slope = rules.scale * q @ k.swapaxes(2, 3), rules.scale
    if rules.soft_cap is not None:
        slope = slope / np.cosh(logits / rules.soft_cap) ** 2
        logits = rules.soft_cap * np.tanh(logits / rules.soft_cap)
    if tile.slopes is not None:
        logits = logits - tile.slopes[:, None, None] * np.abs(ahead)
    hidden = np.zeros(logits.shape, bool)
    if rules.left is not None:
        hidden |= ahead < -rules.left
    if rules.right is not None:
        hidden |= ahead > rules.right
    if queries.segments is not None:
        hidden |= queries.segments[:, None, :, None] != keys.segments[:, None, None, :]
    if queries.valid is not None:
        hidden |= ~queries.valid[:, None, :, None]
    if keys.valid is not None:
        hidden |= ~keys.valid[:, None, None, :]
    logits = np.where(hidden, -np.inf, logits)
    boost = 1.0
    if rules.dropout_rate:
        kept = dropout.keep(queries.noise[..., None], keys.noise, rules.dropout_rate)
        boost = kept / (1 - rules.dropout_rate)

    lse = np.logaddexp.reduce(logits, axis=-1)
    if partial is not None:
        lse = np.logaddexp(lse, partial.lse)
    shift = np.where(np.isneginf(lse), 0, lse)
    weights = np.exp(logits - shift[..., None])
    out = weights * boost @ v
    if partial is not None:
        out += np.exp(partial.lse - shift)[..., None] * partial.out.swapaxes(1, 2)

    delta = (g * out).sum(-1) - d_lse
    d_products = weights * (g @ v.swapaxes(2, 3) * boost - delta[..., None]) * slope
    gradients = [
        d_products @ k,
        d_products.swapaxes(2, 3) @ q,
        (weights * boost).swapaxes(2, 3) @ g,
    ]
    for i in (1, 2):
        x = gradients[i]
        gradients[i] = x.reshape(x.shape[0], -1, group, *x.shape[2:]).sum(2)
    gradients = [
        x.swapaxes(1, 2) + (0 if y is None else y) for x, y in zip(gradients, sums, strict=False)
    ]
    cotangent = Cotangent(d_out, lse.astype(np.float32), delta.astype(np.float32))
    return Partial(out.swapaxes(1, 2), lse), cotangent, Gradients(*gradients)


def assert_close(actual, expected, dtype):
    """Each array's worst error is small beside its largest entry; a residual's is float32's."""
    for name, x, y in zip(expected._fields, actual, expected, strict=True):
        if y is None:
            assert x is None
            continue
        assert (x.shape, x.dtype) == (y.shape, np.float32)
        limit = 2e-5 if name == "lse" else TOLERANCE[dtype] * np.abs(y).max()
        np.testing.assert_allclose(x, y, rtol=0, atol=limit, err_msg=name, equal_nan=False)


def both_passes(kernel, problem, sharding=None):
    """A function that runs the forward and the backward, and its arguments' types."""
    tile, partial, sums, d_out, d_lse = problem.arrays()

    def run(tile, partial, cotangent, sums):
        rules = problem.rules
        return kernel.forward(tile, rules, partial), kernel.backward(tile, rules, cotangent, sums)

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
