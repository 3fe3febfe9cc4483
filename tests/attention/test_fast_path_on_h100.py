"""Calls that users make every day reach a Pallas kernel, with no pass over memory beside it."""

import re

import h100
import jax
import jax.numpy as jnp
import opaque_kernels
import pytest
from jax import P

import charm_jax

pytestmark = pytest.mark.h100


def array(mesh, shape, dtype=jnp.bfloat16, spec=(None, "seq")):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))


def writers(program, shape):
    """The kinds of instruction that write an array whose type matches."""
    entry = program.split("\nENTRY ")[1]
    found = re.findall(rf"= \(?[^=]*?\b{shape}[^=]*? (fusion|copy|custom-call)\(", entry)
    return sorted(found)


def test_a_decoding_step_reads_the_cache_in_the_kernel_alone():
    mesh = h100.mesh(1, 8)
    cache = array(mesh, (4, 8 * 4000, 8, 128))

    def step(query, key, value, position):
        options = {"is_causal": True, "query_offset": position, "mesh": mesh}
        return charm_jax.dot_product_attention(query, key, value, **options)

    query, position = array(mesh, (4, 1, 32, 128), spec=()), array(mesh, (4,), jnp.int32, ())
    program = jax.jit(step).lower(query, cache, cache, position).compile().as_text()
    assert "charm_decoding" in program and " while(" not in program
    assert not writers(program, r"bf16\[4,4\d\d\d,"), "the cache is copied"


def test_a_padded_batch_stays_on_the_kernel():
    mesh = h100.mesh(1, 8)
    x, mask = array(mesh, (2, 8192, 4, 128)), array(mesh, (2, 1, 1, 8192), bool, ())

    def loss(query, key, value, mask):
        return charm_jax.dot_product_attention(query, key, value, mask=mask, mesh=mesh).sum()

    program = opaque_kernels.compile(jax.jit(jax.grad(loss, (0, 1, 2))), x, x, x, mask).as_text()
    assert "mosaic_gpu" in program and " while(" not in program


@pytest.mark.parametrize(("shards", "late"), [(1, 0), (8, 1)])
def test_the_forward_merges_and_rounds_in_its_kernels(shards, late):
    """Of RM+'s three returns on 8 devices, one arrives behind the last tile."""
    mesh = h100.mesh(1, shards)
    x = array(mesh, (1, shards * 1024, 4, 128))

    def attend(query, key, value):
        return charm_jax.dot_product_attention(query, key, value, mesh=mesh, schedule="remerge")

    program = opaque_kernels.compile(jax.jit(attend), x, x, x).as_text()
    assert writers(program, r"\w+\[1,1024,4,128\]") == ["custom-call"] * shards + ["fusion"] * late
