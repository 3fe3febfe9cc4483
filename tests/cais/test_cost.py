"""What `mode="auto"` chooses, and its cost model. `pytest -s` prints the modelled times."""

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
    ("tokens", "width", "hidden"),
    [(256, 4096, 11008), (8192, 4096, 11008), (32768, 4096, 11008), (16384, 8192, 28672)],
)
def test_an_mlp_is_modelled_near_its_roofline(tokens, width, hidden):
    rates, dtype, share, times = Topology.preset("h100"), jnp.dtype("bfloat16"), hidden // 8, []

    def gather(columns):
        shard, w = jnp.zeros((tokens // 8, width), dtype), jnp.zeros((width, columns), dtype)
        return GatherOperands(shard, (w,), (dtype,), keep=True)

    def scatter(columns):
        return ScatterOperands(
            (jnp.zeros((tokens, columns), dtype),), (jnp.zeros((columns, width), dtype),)
        )

    def both_passes():
        options = arguments.options_for("t", 0, "auto", None, None, dtype)
        steps = (None, gather(2 * share)), (scatter(share), None), (None, gather(share))
        times.extend(auto.step_times(rates, options, *step) for step in steps)
        times.append(auto.scatter_beside_times(rates, options, scatter(2 * share)))

    jax.eval_shape(jax.shard_map(both_passes, mesh=mesh_of(t=8), in_specs=(), out_specs=P()))
    barrier, overlap, best = map(sum, (*zip(*times, strict=True), map(min, times)))
    print(f"\n{tokens} x {width}: {1e3 * barrier:.3g}, {1e3 * overlap:.3g}, {1e3 * best:.3g} ms")
    # By hand. The weights have 3 shares of columns, used forward and for dx; 2 more for the dW
    # that hides a transfer. Four collectives each move 7/8 of the activations, which is the 235 MB
    # that test_overlap_on_h100.py counts in the compiled program at 8,192 tokens.
    compute = 2 * tokens * width * share * (3 + 3 + 2) / rates.forward_flops
    transfer = 4 * 7 / 8 * tokens * width * 2 / rates.inside_rate
    assert barrier > compute + transfer and overlap > max(compute, transfer)
    if tokens >= 8192:  # Launches and idle SMs are then a small part.
        assert barrier < 1.1 * (compute + transfer)
