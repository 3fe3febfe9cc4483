"""`linear_attention`'s XLA form against the float64 recurrence: outputs, states and gradients.

Every feature is in a listed case. The drawn ones combine them; `CHARM_DRAWS=20` draws ten times as
many.
"""

import functools
import os
import random

import jax
import jax.numpy as jnp
import linear_cases
import numpy as np
import pytest
from linear_cases import Case

import charm_jax
from charm_jax import reference

LISTED = [
    Case(1, shards=2, layout="zigzag", decay=None),
    Case(23, 3, how="explicit", decay="channel", delta_rule=False, others=(1, 2), documents=2),
    Case(15, 3, "striped", how="shard_map", dtype="float16"),
]
SLOW = [Case(1024, 2, "snake", how="vmap_axis", documents=2, states=False)]


def drawn(seed):
    pick = random.Random(seed).choice
    layout, how = (
        pick(charm_jax.layouts.LAYOUTS),
        pick(["auto", "explicit", "shard_map", "vmap_axis"]),
    )
    shards, is_global = pick([1, 2, 3, 4]), how in ("auto", "explicit")
    tokens = 2 * shards * pick([1, 5, 33, 70, 192])
    others = (1, 1) if how == "vmap_axis" else pick([(1, 1), (2, 1), (1, 2)])
    return Case(
        tokens + pick([0, 1]) * (is_global and layout == "contiguous"),
        shards,
        layout,
        how,
        decay=pick([None, "head", "head", "channel"]),
        delta_rule=pick([True, True, False]),
        documents=pick([0, 2, 9]),
        states=pick([True, False]),
        dtype=pick(["float32", "float32", "bfloat16"]),
        batch=others[0] * pick([1, 2]),
        heads=pick([(2, 2), (2, 6), (3, 6), (1, 2)][: 4 if is_global else 2]),
        sizes=pick([(8, 8), (16, 4), (5, 7)]),
        others=others,
        seed=seed,
    )


DRAWN = [drawn(seed) for seed in range(2 * int(os.environ.get("CHARM_DRAWS", 2)))]


@pytest.mark.parametrize(
    "case", [*LISTED, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW + DRAWN)], ids=str
)
def test_matches_the_recurrence(case):
    linear_cases.check(case)


def test_the_references_gradients_are_those_of_its_outputs():
    given = linear_cases.arrays(Case(9, decay="channel", documents=2))
    given = {name: x if name == "segment_ids" else x.astype(float) for name, x in given.items()}
    gradients = reference.linear_attention(**given)

    def loss(name, step):
        found = reference.linear_attention(**given | {name: given[name] + step})
        return sum((found[x] * given[f"d_{x}"]).sum() for x in ("out", "state"))

    for name in set(gradients) - {"out", "state"}:
        step = 1e-6 * np.random.default_rng(0).normal(size=given[name].shape)
        slope = (loss(name, step) - loss(name, -step)) / 2
        assert slope == pytest.approx((gradients[name] * step).sum(), rel=1e-6)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "spmd_axis_name", ["data", pytest.param(None, marks=pytest.mark.slow, id="explicit")]
)
def test_under_a_sharded_vmap_with_a_shared_initial_state(spmd_axis_name):
    given = linear_cases.arrays(Case(8, batch=2, documents=2))
    state = given["initial_state"][0]
    expected = reference.linear_attention(
        **given | {"initial_state": np.stack([state] * 2), "d_state": 0.0}
    )
    kind = jax.sharding.AxisType.Auto if spmd_axis_name else jax.sharding.AxisType.Explicit
    rows = {name: x for name, x in given.items() if name not in linear_cases.STATES}

    def loss(state, rows):
        attend = functools.partial(charm_jax.linear_attention, initial_state=state)
        d_out = rows.pop("d_out")
        return jnp.sum(jax.vmap(lambda x: attend(**x), spmd_axis_name=spmd_axis_name)(rows) * d_out)

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "seq"), axis_types=(kind,) * 2)):
        found = jax.jit(jax.grad(loss))(state, jax.device_put(rows, jax.P("data", "seq")))
    assert reference.error(found, expected["initial_state"].sum(0)) < 1e-5


@pytest.mark.slow
def test_on_two_sequence_axes_named_against_the_meshs_order():
    given = linear_cases.arrays(Case(24, documents=2, states=False))
    del given["d_out"]
    order = charm_jax.positions(24, "zigzag", 6)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:6], (2, 3)), ("a", "b"))
    found = charm_jax.linear_attention(
        **{name: x[:, order] for name, x in given.items()},
        layout="zigzag",
        mesh=mesh,
        axis_name=("b", "a"),
    )
    assert reference.error(found, reference.linear_attention(**given)["out"][:, order]) < 1e-5
