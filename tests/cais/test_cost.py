"""What `mode="auto"` chooses, and the modelled times in docs/results/benchmarks.md."""

import contextlib

import fake_gpus
import jax
import jax.numpy as jnp
import pytest
import traffic
from cais.helpers import mesh_of
from cais.test_matmuls import sharded
from jax import P

from cais_jax.matmuls import arguments
from cais_jax.matmuls.local import GatherOperands, ScatterOperands
from cais_jax.matmuls.modes import auto
from charm_jax import Topology


@pytest.mark.parametrize(
    ("device", "name", "rows", "expected"),
    [
        (None, "scatter", 65536, {"reduce_scatter", "all_gather"}),
        ("H100", "scatter", 256, {"reduce_scatter", "all_gather"}),
        ("H100", "scatter", 8192, {"ppermute", "all_gather"}),  # Placing the rows costs too much.
        ("H100", "scatter", 32768, {"ppermute"}),
        ("H100", "gather", 8192, {"all_gather", "all_to_all"}),
        ("H100", "all_reduce", 8, set()),
    ],
)
def test_auto_chooses_for_each_pass(device, name, rows, expected):
    function = sharded(name, mesh_of(data=1, tensor=8), mode="auto", partial_dtype=jnp.bfloat16)
    k, f = (4096, 22016) if name == "gather" else (11008, 4096)
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(1, rows, k), (k, f)]]
    with fake_gpus.posing_as(device) if device else contextlib.nullcontext():
        sent = traffic.sends(jax.grad(lambda *a: function(*a).sum(), (0, 1)), *operands)
    assert {each.primitive for each in sent if not each.primitive.startswith("psum")} == expected


@pytest.mark.parametrize(
    ("tokens", "width", "hidden", "documented"),
    [
        (256, 4096, 11008, [0.17, 0.62, 0.16]),
        (8192, 4096, 11008, [2.02, 2.04, 1.90]),
        (32768, 4096, 11008, [7.71, 6.80, 6.80]),
        (16384, 8192, 28672, [15.7, 14.8, 14.8]),
    ],
)
def test_the_documented_times_of_an_mlp(tokens, width, hidden, documented):
    rates, dtype, share, times = Topology.preset("h100"), jnp.dtype("bfloat16"), hidden // 8, []

    def load(columns):
        shard, w = jnp.zeros((tokens // 8, width), dtype), jnp.zeros((width, columns), dtype)
        return GatherOperands(shard, (w,), (dtype,), keep=True)

    def reduce(columns):
        return ScatterOperands(
            (jnp.zeros((tokens, columns), dtype),), (jnp.zeros((columns, width), dtype),)
        )

    def both_passes():
        options = arguments.options_for("t", 0, "auto", None, None, dtype)
        steps = (None, load(2 * share)), (reduce(share), None), (None, load(share))
        times.extend(auto.step_times(rates, options, *step) for step in steps)
        times.append(auto.scatter_beside_times(rates, options, reduce(2 * share)))

    jax.eval_shape(jax.shard_map(both_passes, mesh=mesh_of(t=8), in_specs=(), out_specs=P()))
    totals = [1e3 * sum(each) for each in (*zip(*times, strict=True), map(min, times))]
    assert totals == pytest.approx(documented, rel=0.005, abs=0.005)
