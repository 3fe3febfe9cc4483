"""Block-sparse masks on the compiled kernels."""

import cases
import drawn_masks
import gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import charm_jax
from charm_jax import masks
from charm_jax.kernels.pallas import PallasKernel, work_lists
from charm_jax.kernels.pallas.kernel import DecodingKernel
from charm_jax.kernels.pallas.launch import Launch


def with_a_table(queries, keys, block_size, offset=0, heads=2, key_heads=1, size=64):
    arguments = cases.qkv(queries, keys, 1, heads, key_heads, size, dtype=jnp.bfloat16)
    blocks = -(-np.array([max(keys, offset + queries), keys]) // block_size)
    table = np.random.default_rng(1).random((1, heads, *blocks)) < 0.5
    where = drawn_masks.natural(1, queries, keys, offset)
    mask = drawn_masks.block_sparse(table, block_size, *where)
    return arguments | {"mask": mask, "query_offset": offset}


@pytest.mark.parametrize(
    ("gpu", "block_size", "offset"),
    [
        ("h100", (128, 128), 0),  # the work lists alone
        ("h100", (1, 3), 0),  # words for each query, several of them
        ("b200", (48, 80), 10),  # words that are selected
        ("a100", (1, 64), 0),
    ],
    indirect=["gpu"],
)
def test_matches_float64(gpu, block_size, offset):
    arguments = with_a_table(256, 256, block_size, offset)
    cases.check(arguments, tolerance=1e-2, implementation=gpus.kernel(gpu))


def test_decoding_reads_the_blocks_that_some_head_keeps(gpu):
    arguments = with_a_table(3, 1100, (64, 96), offset=1022, heads=4, key_heads=2)
    mask = arguments.pop("mask")
    out = jax.jit(
        lambda mask: charm_jax.dot_product_attention(
            **arguments, mask=mask, is_causal=True, implementation=DecodingKernel()
        )
    )(mask.mask)
    expected = charm_jax.reference.attention(**arguments, mask=mask.dense, is_causal=True)
    assert charm_jax.reference.error(out, expected["out"]) < 1e-2


@pytest.mark.parametrize(
    ("architecture", "layout", "shards"), [("hopper", "zigzag", 2), ("blackwell", "contiguous", 1)]
)
def test_a_tenth_of_the_blocks_is_a_tenth_of_the_work(monkeypatch, architecture, layout, shards):
    """It counts the steps in the work lists that a program with a traced table hands its kernels,
    on all devices."""
    heads, blocks, pairs = 4, 20, {}

    def count(launch, inputs, carry):
        def add(lists):
            steps = lists[..., [work_lists.TOTAL_COUNT, work_lists.MASKED_COUNT]].sum((0, 1))
            pairs.setdefault(launch.name, []).append(steps * rows * columns)

        assert inputs.work_list.shape[1] == launch.scheduler.thread_blocks(1)
        rows = tokens // launch.scheduler.row_blocks
        columns = tokens // (inputs.work_list.shape[2] - work_lists.COLUMN_BLOCKS)
        jax.debug.callback(add, inputs.work_list)
        like = jnp.zeros_like(inputs.work_list[0, 0, 0])
        return {n: jnp.full((1, *x.shape), like, x.dtype) for n, x in launch.results.items()}

    def loss(query, key, table):
        return charm_jax.dot_product_attention(
            query,
            key,
            key,
            mask=masks.block_sparse(table, 128),
            implementation=PallasKernel(architecture=architecture),
            mesh=cases.mesh(seq=shards),
            layout=layout,
            schedule="ring",
        ).sum()

    monkeypatch.setattr(Launch, "__call__", count)
    tokens = 128 * blocks // shards
    table = np.random.default_rng(0).permutation(heads * blocks**2) % 10 == 0
    query, key = (np.zeros((1, 128 * blocks, n, 128), jnp.bfloat16) for n in (heads, 2))
    try:
        jax.jit(jax.grad(loss))(query, key, table.reshape(1, heads, blocks, blocks))
        jax.effects_barrier()
    finally:
        jax.clear_caches()  # They hold the kernels that only count.
    tenth = heads * (128 * blocks) ** 2 // 10
    assert len(pairs) == 2
    assert all(sum(steps).tolist() == [tenth, 0] for steps in pairs.values())
