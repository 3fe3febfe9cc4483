"""A mask means the same in the compiled kernels as in JAX's own evaluation of its function.

`CHARM_DRAWS=20` draws ten times as many formulas, nested ones too, and reads them in every pass.
"""

import functools
import operator
import os

import drawn_formulas
import gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from drawn_formulas import Formula

from charm_jax import masks
from charm_jax.kernels.interface import Cotangent, Gradients, KernelConfig, TileArrays, Tokens
from charm_jax.kernels.pallas import Blocks, Tuning, integer_ops
from charm_jax.masks.operations import OPERATIONS

DRAWS = int(os.environ.get("CHARM_DRAWS", "2"))
TOKENS = 128
TOGETHER = 64  # formulas in one kernel
# The narrowest blocks, whose code is the shortest to compile.
BLOCKS = {"hopper": Blocks(64, 64, 2), "ampere": Blocks(64, 16, 2), "blackwell": Blocks(128, 64, 2)}


def tokens(rng):
    """Positions, and both sides' data."""
    start = rng.choice([0, -40, 70])
    positions = np.arange(TOKENS, dtype=np.int32)[None]
    data = (drawn_formulas.token_data(rng, TOKENS) for _ in range(2))
    return positions + np.int32(start), positions, *data


def by_jax(function, q, k, x, y):
    """An operation at a time: under jit, XLA takes a cast of False times infinity to be zero."""
    rows, columns = jax.tree.map(jnp.transpose, (q, x)), jax.tree.map(jnp.asarray, (k, y))
    return np.asarray(function(rows[0], columns[0], rows[1], columns[1]))


def by_kernel(gpu, backward, function, q, k, x, y):
    """The pairs that each kernel sees, as [queries, keys]. All logits are zero, and the identity
    matrix is the other factor of each product, so a result is positive where its pair is seen."""
    mask = masks.from_function(function, x, y)
    config, eye = KernelConfig(1.0, mask.rule), jnp.eye(TOKENS, dtype=jnp.bfloat16)[None, :, None]
    sides = Tokens(q, mask.query_data), Tokens(k, mask.key_data)
    blocks = BLOCKS[gpus.ARCHITECTURES[gpu.chip]]
    kernel = gpus.kernel(gpu, tuning=Tuning(blocks, blocks, blocks))
    if not backward:
        out = kernel.forward(TileArrays(0 * eye, eye, eye, *sides), config, None).out
        return [np.asarray(out[0, :, 0]) > 0]
    zeros = np.zeros((1, 1, TOKENS), np.float32)
    tile, cotangent = TileArrays(0 * eye, eye, 0 * eye, *sides), Cotangent(eye, zeros, zeros - 1)
    sums = jax.device_get(kernel.backward(tile, config, cotangent, Gradients()))
    return [sums.query[0, :, 0] > 0, sums.value[0, :, 0].T > 0]


def misread(gpu, formulas, arrays, backward=False):
    """The text of a formula that a kernel gets wrong, or None. They are joined by xor, so that
    each decides every pair, and only a failure costs a compilation for each half."""

    def joined(*x):
        return functools.reduce(operator.xor, (formula.function(*x) for formula in formulas))

    expected = by_jax(joined, *arrays)
    if all((seen == expected).all() for seen in by_kernel(gpu, backward, joined, *arrays)):
        return None
    if len(formulas) > 1:
        for half in (formulas[::2], formulas[1::2]):
            if found := misread(gpu, half, arrays, backward):
                return found
    return " ^ ".join(formula.text for formula in formulas)


@pytest.mark.every_jax
@pytest.mark.parametrize("seed", range(DRAWS // 2))
@pytest.mark.parametrize("gpu", ["h100", "b200", "a100"], indirect=True)
def test_drawn_formulas_mean_what_they_mean_in_jax(gpu, seed):
    """The generations share the code for masks, so the first draw gives the others one kernel."""
    rng = np.random.default_rng([seed, ord(gpu.chip[0])])
    formulas = drawn_formulas.every_operation(rng, depth=min(seed, 2))
    if seed == 0 and gpu.chip != "h100":
        formulas = formulas[:16]
    for start in range(0, len(formulas), TOGETHER):
        chosen = formulas[start : start + TOGETHER]
        assert misread(gpu, chosen, tokens(rng), backward=seed % 2) is None


ONCE_MISREAD = [
    Formula("a constant for the future", lambda q, k, *_: jnp.where(k > q, -1, q - k) >= 0),
    Formula("sinks and a window", lambda q, k, *_: abs(jnp.where(k < 4, 0, q - k)) <= 8),
    Formula("a remainder of two pair values", lambda q, k, *_: (q + k) % (q - k) < -1),
    Formula(
        "a cast of infinity", lambda q, k, x, y: jnp.float32(jnp.int32(z := x.real - y.real)) >= z
    ),
    Formula("abs of the lowest integer", lambda q, k, *_: abs((q - k) << 31) <= (q - k) & 31),
]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_formulas_that_mosaic_gpu_would_misread(gpu, backward):
    assert misread(gpu, ONCE_MISREAD, tokens(np.random.default_rng(0)), backward) is None


def test_the_drawn_formulas_expose_mosaics_own_select(gpu, monkeypatch):
    monkeypatch.setitem(integer_ops.INT32_OPERATIONS, "select_n", OPERATIONS["select_n"].traced)
    rng = np.random.default_rng([0, ord("h")])
    formulas = drawn_formulas.every_operation(rng, depth=0)
    choices = [x for x in formulas if "where(" in x.text and x.text[:3] in ("lt(", "ge(")]

    def joined(*x):
        return functools.reduce(operator.xor, (formula.function(*x) for formula in choices))

    arrays = tokens(rng)
    assert (by_kernel(gpu, False, joined, *arrays)[0] != by_jax(joined, *arrays)).any()
