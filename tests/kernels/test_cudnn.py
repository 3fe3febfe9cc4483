"""cuDNN as a tile kernel. The conformance suite holds its numbers."""

import functools
import re

import cases
import fake_gpus
import jax
import jax.numpy as jnp
import numpy as np
import plain_cudnn
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from charm_jax import Topology, dot_product_attention, masks, reference
from charm_jax.attention.one_device import on_one_device
from charm_jax.kernels import table
from charm_jax.kernels.cudnn import CudnnKernel, patches
from charm_jax.kernels.interface import KernelConfig
from charm_jax.masks.static_mask import StaticMask

PLAIN = CudnnKernel(plain_cudnn)
ARRAYS = cases.qkv(16, dtype=jnp.bfloat16)
POSITIONS = st.lists(st.integers(0, 15), min_size=1, unique=True).map(np.int32)


@settings(derandomize=True, database=None, deadline=None)
@given(POSITIONS, POSITIONS)
def test_patches_cover_each_visible_pair_once(queries, keys):
    cover = patches.cover(queries, keys, StaticMask(right=0))
    rows, columns = (
        np.concatenate([x[slice(*run)] for run in order])
        for x, order in ((queries, cover.query_order), (keys, cover.key_order))
    )
    covered = np.zeros((len(rows), len(columns)), int)
    for band, seen in cover.bands:
        for patch in seen:
            part = covered[slice(*band), slice(*patch.keys)]
            part += np.tri(len(part), dtype=int) if patch.causal else 1
    assert (sorted(rows), sorted(columns)) == (sorted(queries), sorted(keys))
    np.testing.assert_array_equal(covered, rows[:, None] >= columns)


@pytest.mark.parametrize(
    ("mapped", "schedule", "calls"), [(0, "ring", 3), (0, "all_to_all", 1), (1, "charm", None)]
)
@pytest.mark.every_jax
def test_it_lowers_for_cuda_under_a_schedule(mapped, schedule, calls):
    """A ring's first tile is one causal call. Each other is half the keys or half the queries."""
    attend = functools.partial(dot_product_attention, mesh=cases.mesh(seq=4))
    if mapped:
        attend = functools.partial(on_one_device, shards=4)
    how = {"schedule": schedule, "topology": Topology(4), "layout": "zigzag", "is_causal": True}

    def loss(arrays):
        return attend(**arrays, **how, implementation="cudnn").astype(float).sum()

    arrays = cases.qkv(1024, heads=8, kv_heads=4, size=64, dtype=jnp.bfloat16)
    traced = jax.jit(jax.grad(loss)).trace(arrays)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmax(" in text and "__cudnn$fmhaSoftmaxBackward(" in text
    assert "dot_general" not in text and "CustomSPMDPartitioning" not in text
    if calls:
        shapes = re.findall(r"__cudnn\$fmhaSoftmax\(.* : (.*) ->", text)
        assert len(set(shapes)) == calls


@pytest.mark.parametrize("pulled", [["residual"], ["out", "residual"]])
def test_the_residual_has_its_gradient_where_the_output_has_none(pulled):
    how = {"mesh": cases.mesh(seq=2), "implementation": PLAIN, "pulled": pulled}
    found, expected = cases.run(ARRAYS | {"is_causal": True}, 2, **how)
    assert max(reference.error(found[name], expected[name]) for name in expected) < 3e-2


@pytest.mark.parametrize("is_causal", [False, True])
def test_few_queries(is_causal):
    arguments = cases.qkv(3, 16, dtype=jnp.float16) | {"is_causal": is_causal}
    cases.check(arguments, 4, mesh=cases.mesh(seq=4), implementation=PLAIN, tolerance=4e-3)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (cases.qkv(16), "not float32"),
        (cases.qkv(16, size=12, dtype=jnp.bfloat16), "not 12 for keys"),
        (cases.qkv(15, dtype=jnp.bfloat16), "a length that has to be padded"),
        ({"bias": np.zeros((1, 1))}, "no bias"),
        ({"mask": np.ones((1, 16), bool)}, "no mask"),
        ({"mask": masks.prefix_lm(3)}, "no mask"),
        ({"segment_ids": np.zeros(16, int)}, "no segment_ids"),
        ({"key_value_seq_lengths": 3}, "no lengths"),
        ({"local_window_size": 3}, "no local_window_size"),
        ({"logits_soft_cap": 3.0}, "no logits_soft_cap"),
        ({"alibi_slopes": np.ones(4)}, "no alibi_slopes"),
        ({"dropout_rate": 0.5, "dropout_rng": np.zeros(2, np.uint32)}, "no dropout"),
        ({"is_causal": True, "query_offset": 3}, "with a query_offset"),
        ({"is_causal": True, "layout": "striped"}, "with the striped layout"),
        ({"is_causal": True, "layout": "snake"}, "with the snake layout"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_it_refuses_the_rest_by_name(options, name):
    call = functools.partial(dot_product_attention, **ARRAYS | options, mesh=cases.mesh(seq=2))
    with pytest.raises(ValueError, match=f'implementation="cudnn" can\'t serve: .*{name}'):
        jax.eval_shape(
            lambda: jax.jit(lambda q: call(query=q, implementation="cudnn"))(call.keywords["query"])
        )


def test_it_is_never_chosen_unasked_and_a_warning_names_it_where_it_would_serve(monkeypatch):
    monkeypatch.setattr(table, "TABLE", (table.CUDNN, table.XLA))
    for card, size, named in (("A100", 128, True), ("A100", 256, False), ("T4", 128, False)):
        tile = table.sample_tile(head_size=size)
        choice = table.choose(None, fake_gpus.chip(card), tile, KernelConfig(1.0))
        assert choice.entry is table.XLA
        assert ('implementation="cudnn"' in choice.warning) == named
