"""What XLA makes of an attention call for clusters of H100s. Run with -s for the figures."""

import functools
import re

import h100
import hlo
import jax
import jax.numpy as jnp
import opaque_kernels
import pytest
from flax import nnx
from jax import P
from jax.sharding import NamedSharding

import charm_jax

pytestmark = pytest.mark.h100


@functools.cache
def compiled(schedule, nodes, per_node, tokens=2048, heads=8, kv_heads=8, **options):
    """The output and the gradients, with `tokens` on each device."""
    mesh = h100.mesh(nodes, per_node)
    attend = functools.partial(
        charm_jax.dot_product_attention, mesh=mesh, schedule=schedule, **options
    )

    def both(d_out, *inputs):
        out, back = jax.vjp(attend, *inputs)
        return out, back(d_out)

    arguments = (
        jax.ShapeDtypeStruct(
            (1, tokens * mesh.size, n, 128),
            jnp.bfloat16,
            sharding=NamedSharding(mesh, P(None, "seq")),
        )
        for n in (heads, heads, kv_heads, kv_heads)
    )
    lowered = opaque_kernels.lower(jax.jit(both), *arguments)
    return hlo.assert_groups_hold_only_permutes(lowered, opaque_kernels.OPTIONS)


def test_the_topology_is_read_from_the_devices():
    assert charm_jax.Topology.from_mesh(h100.mesh(2, 8)) == charm_jax.Topology.preset("h100")
    across = h100.mesh(2, 8, {"seq": 4, "tensor": 4})
    assert charm_jax.Topology.from_mesh(across).group_size == 2


@pytest.mark.parametrize(
    ("schedule", "nodes", "per_node"),
    [("merge", 1, 4), ("remerge", 1, 6), ("charm", 3, 4), ("charm", 4, 8), ("ring", 4, 8)],
)
@pytest.mark.every_jax
def test_every_transfer_but_each_passs_last_flies_behind_a_kernel(schedule, nodes, per_node):
    order = h100.order(compiled(schedule, nodes, per_node))
    assert h100.hidden(order) >= per_node, order
    assert h100.exposed(order) <= 2, order


@pytest.mark.parametrize(("nodes", "per_node"), [(3, 4), (4, 8)])
@pytest.mark.every_jax
def test_charms_last_output_returns_behind_a_kernel_too(nodes, per_node):
    order = h100.order(compiled("charm", nodes, per_node))
    # What is left is the last keys' gradients, which stay inside a node.
    assert h100.exposed(order) == 1 and order.endswith(("B", "SD")), order


@pytest.mark.every_jax
def test_a_causal_call_with_grouped_heads_overlaps_too():
    order = h100.order(compiled("charm", 2, 2, kv_heads=2, is_causal=True, layout="zigzag"))
    assert "SKD" in order and h100.exposed(order) <= 2, order


def test_the_only_other_collective_is_the_range_of_each_key_channel():
    found = re.findall(
        r"(\w+\[[\d,]*\])\S* (all-\w+)(?:-done)?\(", compiled("charm", 3, 4).as_text()
    )
    assert found == [("bf16[2,1,8,128]", "all-reduce")]


def test_temporary_memory_hardly_grows_with_the_devices():
    few, many = (
        compiled("charm", *cluster).memory_analysis().temp_size_in_bytes
        for cluster in ((3, 4), (4, 8))
    )
    print(f"temporaries on 32 devices over those on 12: {many / few:.2f}")
    assert many / few == pytest.approx(1.05, rel=0.03)


def test_charm_needs_little_more_memory_than_the_ring():
    charm, ring = (h100.memory(compiled(schedule, 4, 8)) for schedule in ("charm", "ring"))
    print(f"charm's memory over the ring's: {charm / ring:.2f}")
    assert charm / ring == pytest.approx(1.24, rel=0.03)


def test_a_million_tokens_fit_32_devices():
    program = compiled("charm", 4, 8, 2**20 // 32, 32, 32, is_causal=True, layout="zigzag")
    print(f"a million tokens: {h100.memory(program) / 1e9:.1f} GB a device")
    assert h100.memory(program) == pytest.approx(9.1e9, rel=0.03)


class Block(nnx.Module):
    def __init__(self, **axes):
        attend = charm_jax.flax.attention_fn(
            is_causal=True, layout="zigzag", schedule="charm", **axes
        )
        self.attention = nnx.MultiHeadAttention(
            num_heads=4,
            in_features=384,
            qkv_features=512,
            use_bias=False,
            dtype=jnp.bfloat16,
            decode=False,
            attention_fn=attend,
            rngs=nnx.Rngs(0),
        )

    def __call__(self, x, ids, out_sharding):
        mask = charm_jax.flax.Segments(ids)
        return x + self.attention(x, mask=mask, out_sharding=out_sharding)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.every_jax
def test_a_sharded_flax_block_gathers_only_weights_and_overlaps(explicit):
    mesh = h100.mesh(2, 8, {"seq": 4, "data": 2, "tensor": 2}, explicit)
    axes = {} if explicit else {"batch_axis_name": "data", "head_axis_name": "tensor"}
    graph, weights = nnx.split(nnx.eval_shape(lambda: Block(mesh=mesh, **axes)))
    rows = P("data", "seq")

    def placed(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def fully_sharded(w):
        spec = P("data", "tensor") if w.shape[0] == 384 else P("tensor", None, "data")
        return placed(w.shape, w.dtype, spec)

    @functools.partial(
        jax.checkpoint,
        policy=jax.checkpoint_policies.save_only_these_names(*charm_jax.CHECKPOINT_NAMES),
    )
    def block(weights, x, ids):
        return nnx.merge(graph, weights)(x, ids, rows if explicit else None)

    def loss(*arguments):
        return jnp.square(block(*arguments)).sum()

    arguments = (
        jax.tree.map(fully_sharded, weights),
        placed((2, 4 * 1280, 384), jnp.bfloat16, rows),
        placed((2, 4 * 1280), jnp.int32, rows),
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), opaque_kernels.tracing():
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(*arguments)
    lowered = traced.lower(lowering_platforms=("cuda",))
    program = hlo.assert_groups_hold_only_permutes(lowered, opaque_kernels.OPTIONS)

    gathered = re.findall(r"= (.*) (?:all-gather|all-to-all)(?:-start)?\(", program.as_text())
    assert gathered and not re.search(r"\b(1280|2560|5120)\b", str(gathered)), gathered
    order = h100.order(program, within="attend_shards")
    assert h100.hidden(order) >= 6 and h100.exposed(order) <= 2, order
