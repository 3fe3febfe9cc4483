"""Compiled for 8 H100, `overlap` hides its transfers behind matmuls."""

import re

import h100
import hlo
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import cais_jax

MATMUL = r"__cublas|__triton\w*gemm"
ROWS, COLUMNS = P("t"), P(None, "t")
# The function, the specs of its arguments and results, and its transfers over both passes.
CASES = {
    "gather": (
        lambda x, w: cais_jax.all_gather_matmul(x, w, axis_name="t", gather_axis=0),
        (ROWS, COLUMNS),
        COLUMNS,
        14,
    ),
    "scatter": (
        lambda x, w: cais_jax.matmul_reduce_scatter(x, w, axis_name="t", scatter_axis=0),
        (COLUMNS, ROWS),
        ROWS,
        14,
    ),
    "all_reduce": (
        lambda x, w: cais_jax.matmul_all_reduce(x, w, axis_name="t"),
        (COLUMNS, ROWS),
        P(),
        7,
    ),
    "fused": (
        lambda *a: cais_jax.matmul_norm_matmul(*a, axis_name="t", scatter_axis=0),
        (COLUMNS, ROWS, ROWS, COLUMNS),
        (COLUMNS, ROWS),
        44,
    ),
}


@pytest.mark.h100
@pytest.mark.parametrize("name", CASES)
def test_a_matmul_runs_during_every_transfer_and_groups_hold_only_permutes(name):
    function, in_specs, out_specs, hidden = CASES[name]
    mesh = h100.mesh(1, 8, {"t": 8})
    sharded = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)

    def both(*arguments):
        value, pull_back = jax.vjp(sharded, *arguments)
        return value, pull_back(value)

    arguments = [
        jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16, sharding=NamedSharding(mesh, spec))
        for spec in in_specs
    ]
    compiled = hlo.assert_groups_hold_only_permutes(jax.jit(both).lower(*arguments))
    order = h100.order(compiled, kernel=MATMUL)
    assert len(re.findall("SK+D", order)) == hidden, order
    # Only the all-reduce's closing all-gather has no matmul left to hide behind.
    assert order.count("S") + order.count("B") - hidden == (name == "all_reduce"), order
