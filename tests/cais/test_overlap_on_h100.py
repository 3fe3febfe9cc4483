"""Compiled for 8 H100, `overlap` hides its transfers behind matmuls, and adds little to them."""

import collections
import functools
import re

import h100
import hlo
import jax
import jax.numpy as jnp
import passes
import pytest
import sass
from cais.graph import blocks
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import cais_jax
from charm_jax._base import compat

pytestmark = pytest.mark.h100

ROWS, COLUMNS = P("t"), P(None, "t")
FUSED = (COLUMNS, ROWS, ROWS, COLUMNS), (COLUMNS, ROWS)
# The function, the specs of its arguments and results, and its transfers over both passes.
CASES = {
    "all_reduce": (cais_jax.matmul_all_reduce, (COLUMNS, ROWS), P(), 7),
    "fused": (functools.partial(cais_jax.matmul_norm_matmul, scatter_axis=0, tiles=2), *FUSED, 38),
}


def lower_both_passes(function, shapes, in_specs, out_specs):
    mesh = h100.mesh(1, 8, {"t": 8})
    sharded = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    return lower_on(mesh, sharded, shapes, in_specs)


def lower_on(mesh, function, shapes, specs):
    def both(*arguments):
        value, pull_back = jax.vjp(function, *arguments)
        return value, pull_back(value)

    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    return jax.jit(both, out_shardings=(None, shardings)).lower(
        *(
            jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)
            for shape, sharding in zip(shapes, shardings, strict=True)
        )
    )


def collectives(compiled):
    """How many there are of each kind."""
    kinds = "|".join(("collective-permute", *passes.COLLECTIVES))
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))


@pytest.mark.every_jax
@pytest.mark.parametrize("name", CASES)
def test_a_matmul_runs_during_every_transfer_and_groups_hold_only_permutes(name):
    function, in_specs, out_specs, hidden = CASES[name]
    function, shapes = functools.partial(function, axis_name="t"), [(4096, 4096)] * len(in_specs)
    lowered = lower_both_passes(function, shapes, in_specs, out_specs)
    order = h100.order(hlo.assert_groups_hold_only_permutes(lowered), kernel=passes.MATMUL)
    assert h100.hidden(order) == hidden, order
    # Only the all-reduce's closing all-gather has no matmul left to hide behind.
    assert order.count("S") + order.count("B") - hidden == (name == "all_reduce"), order


@functools.cache
def llama_mlp(mode, tokens=8192, width=4096, hidden=11008):
    """MB on the wire, MB beside the matmuls, and the order. The sizes are LLaMA-7B's."""

    def plain(x, w_gate, w_up, w_down):
        x = lax.all_gather(x, "t", tiled=True)
        return lax.psum_scatter((jax.nn.silu(x @ w_gate) * (x @ w_up)) @ w_down, "t", tiled=True)

    def ours(x, w_gate, w_up, w_down):
        options = {"axis_name": "t", "mode": mode, "partial_dtype": jnp.bfloat16}
        gate, up = cais_jax.all_gather_matmul(x, (w_gate, w_up), gather_axis=0, **options)
        h = jax.nn.silu(gate) * up
        return cais_jax.matmul_reduce_scatter(h, w_down, scatter_axis=0, **options)

    shapes = (tokens, width), (width, hidden), (width, hidden), (hidden, width)
    function = plain if mode == "plain" else ours
    lowered = lower_both_passes(function, shapes, (ROWS, COLUMNS, COLUMNS, ROWS), ROWS)
    compiled, kernels = sass.compile(lowered)
    if mode == "nvlink":
        sass.assert_at_full_speed(kernels)
    wire, beside = passes.on_the_wire(compiled, 8), sum(passes.beside_matmuls(compiled).values())
    order = h100.order(compiled, kernel=passes.MATMUL)
    print(f"{mode}: {wire / 1e6:.0f} MB on the wire, {beside / 1e6:.0f} MB beside, {order}")
    return wire / 1e6, beside / 1e6, order


def test_the_counts_of_plain_xla():
    wire, beside, _ = llama_mlp("plain")
    assert wire == 4 * 7 * 1024 * 4096 * 2 / 1e6  # Four collectives, of seven shards each.
    # At the least, the activation reads two arrays and writes one, and its gradient three and two.
    assert 8 * 8192 * 1376 * 2 / 1e6 <= beside <= 450


@pytest.mark.parametrize(("mode", "most"), [("overlap", 1000), ("auto", 550)])
def test_no_more_on_the_wire_than_plain_xla_and_little_beside_the_matmuls(mode, most):
    wire, beside, _ = llama_mlp(mode)
    assert wire == llama_mlp("plain")[0]
    assert beside <= most


@pytest.mark.old_ptxas
@pytest.mark.skipif(not compat.KERNELS_REACH_PEERS, reason="it needs jax 0.11.2")
def test_nvlink_needs_no_collective_and_moves_little_beside_its_matmuls():
    wire, beside, order = llama_mlp("nvlink")
    assert (wire, set(order)) == (0, {"K"}) and beside <= 600


@pytest.mark.every_jax
def test_overlap_hides_every_transfer_of_an_mlp():
    order = llama_mlp("overlap")[2]
    # Seven turns for each gather and for the scatter, and one transfer behind a weight's gradient.
    assert h100.hidden(order) == order.count("S") == 22, order
    assert "B" not in order


def test_auto_takes_turns_only_where_the_matmuls_are_large():
    small, large = (llama_mlp("auto", *sizes)[2] for sizes in [(256,), (16384, 8192, 28672)])
    assert small.count("S") + small.count("B") == 4
    assert len(re.findall("SK+D", large)) >= 15  # The turns of two steps, and one more transfer.


def test_fuse_leaves_no_blocking_collective_in_a_block():
    weights = blocks.weights(width=4096, heads=32, head_dim=128, hidden=11008)
    shapes, specs = zip(((4, 2048, 4096), blocks.STREAM), *weights.values(), strict=True)
    mesh = h100.mesh(1, 8, {"data": 1, "t": 8})

    def compiled(block):
        function = jax.shard_map(
            lambda x, *w: block(x, dict(zip(weights, w, strict=True))),
            mesh=mesh,
            in_specs=specs,
            out_specs=blocks.STREAM,
        )
        return lower_on(mesh, function, shapes, specs).compile()

    plain, fused = compiled(blocks.block), compiled(cais_jax.fuse(blocks.block))
    for name, each in {"plain": plain, "fused": fused}.items():
        beside = sum(passes.beside_matmuls(each).values()) / 1e6
        print(f"{name}: {beside:.0f} MB beside,", h100.order(each, kernel=passes.MATMUL))
    order, found = h100.order(fused, kernel=passes.MATMUL), collectives(fused)
    # The all-reduce sums the gradients of the norms' parameters, as in the plain block.
    assert found == {"collective-permute": 6 * 7, "all-to-all": 2, "all-reduce": 1}
    assert h100.hidden(order) >= 6 * 7 + 2, order
    assert passes.on_the_wire(fused, 8) == pytest.approx(passes.on_the_wire(plain, 8), rel=1e-3)


@pytest.mark.parametrize("explicit", [False, True], ids=["Auto", "Explicit"])
def test_hooks_with_fsdp_gather_only_weights_and_q_k_and_v_share_their_rows(explicit):
    mesh = h100.mesh(2, 8, {"data": 2, "tensor": 8}, explicit)
    spec = None if explicit else P("data")
    column = cais_jax.flax.column_parallel(leading_spec=spec)
    row = cais_jax.flax.row_parallel(leading_spec=spec, mode="overlap")

    def attention(x, *kernels):
        q, k, v = (column(x, w, (((2,), (0,)), ((), ()))) for w in kernels[:3])
        return row(q * k + v, kernels[3], (((2, 3), (0, 1)), ((), ())))

    shapes = (2, 8192, 1024), *[(1024, 8, 128)] * 3, (8, 128, 1024)
    specs = *[P("data", "tensor")] * 4, P("tensor", None, "data")
    compiled = lower_on(mesh, attention, shapes, specs).compile()
    assert not collectives(compiled)["all-reduce"], "a weight's gradient is not scattered"
    # Four transfers of seven shards of the rows. The weights' halves, counted as eighths, add 11%.
    assert 1 <= passes.on_the_wire(compiled, 8) / (4 * 7 * 1024 * 1024 * 2) < 1.2
