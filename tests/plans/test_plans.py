"""Plans cover each tile once, and the verifier notices when they don't."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.verify_plan import PlanError, verify

from charm_jax import layouts, schedules
from charm_jax.plans.joins import Joined, Joins
from charm_jax.plans.plan import Piece, Side, Span, Step, Tile
from charm_jax.plans.prune import prune
from charm_jax.plans.transpose import transpose, with_outputs
from charm_jax.schedules.grid import Grid
from charm_jax.schedules.tasp import cycles

COMPOSED = [f"{between}/{inside}" for between in schedules.BETWEEN for inside in schedules.INSIDE]


def divisors(number):
    return [size for size in range(1, number + 1) if number % size == 0]


def build(name, devices, group):
    return schedules.build(name, Grid(tuple(range(devices)), group, slices=4, key_tokens=4))


def verify_both(plan):
    verify(with_outputs(plan))
    verify(transpose(plan), backward=True)


@pytest.mark.parametrize(
    "counts", [[*range(1, 33), 64], pytest.param(range(33, 64), marks=pytest.mark.slow)]
)
def test_the_papers_schedules_on_every_cluster_up_to_64_devices(counts):
    for devices in counts:
        for name in ("ring", "merge", "remerge"):
            verify_both(build(name, devices, devices))
        for group in divisors(devices):
            verify_both(build("charm", devices, group))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.data())
def test_any_schedule_on_any_cluster_under_any_window(data):
    devices = data.draw(st.integers(1, 64))
    group, near = (data.draw(st.sampled_from(divisors(devices))) for _ in range(2))
    blocks = [f"{devices // near}q{near}k", f"{devices // near}k{near}q"]
    name = data.draw(st.sampled_from([*schedules.NAMED, *COMPOSED, *blocks]))
    grid = Grid(
        tuple(data.draw(st.permutations(range(devices)))),
        group,
        slices=data.draw(st.sampled_from([1, 2, 4, 6, 48])),
        group_heads=data.draw(st.sampled_from([1, 3, 4])),
        key_tokens=data.draw(st.integers(1, 5)),
        may_swap=data.draw(st.booleans()),
        slow_swaps=data.draw(st.booleans()),
    )
    reach = st.none() | st.integers(-3, 4 * devices)
    layout = data.draw(st.sampled_from(layouts.LAYOUTS))
    needed = layouts.visible_pairs(layout, devices, 4, 4, data.draw(reach), data.draw(reach)) > 0
    verify_both(prune(schedules.build(name, grid), needed))


@pytest.mark.parametrize("name", ["charm", "double_ring", "all_gather", "keys/queries"])
@pytest.mark.parametrize(("devices", "group"), [(4, 2), (8, 2), (8, 4), (12, 3)])
def test_where_swaps_are_slow_no_two_groups_devices_swap(name, devices, group):
    plan = schedules.build(name, Grid(tuple(range(devices)), group, slow_swaps=True))
    verify_both(plan)
    everyone = np.arange(devices)
    for step in transpose(plan).steps:
        for sender in (transfer.sender for transfer in step.fetches + step.returns):
            assert not ((sender // group != everyone // group) & (sender[sender] == everyone)).any()


def change(plan, index, **fields):
    steps = list(plan.steps)
    steps[index] = steps[index]._replace(**fields)
    return replace(plan, steps=tuple(steps))


def faults(plan):
    for index, step in enumerate(plan.steps):
        if step.tiles:
            yield change(plan, index, tiles=())
            yield change(plan, index, tiles=step.tiles * 2)
            yield change(plan, index, tiles=(Tile(step.tiles[0].keys, step.tiles[0].queries),))
        for kind in ("fetches", "returns"):
            transfers = getattr(step, kind)
            for which, transfer in enumerate(transfers):
                others = transfers[:which] + transfers[which + 1 :]
                for instead in (
                    (),
                    (transfer, transfer),
                    (transfer._replace(sender=np.roll(transfer.sender, 1)),),
                    (transfer._replace(sender=np.append(transfer.sender[:-1], -1)),),
                    (transfer._replace(part=Span(0, 1, 97)),),
                ):
                    yield change(plan, index, **{kind: others + instead})


@pytest.mark.parametrize("name", schedules.NAMED)
@pytest.mark.parametrize("backward", [False, True])
def test_the_verifier_rejects_every_single_fault(name, backward):
    plan = (transpose if backward else with_outputs)(build(name, 4, 2))
    broken = list(faults(plan))
    assert len(broken) > 10
    for each in broken:
        with pytest.raises(PlanError):
            verify(each, backward=backward)


def test_the_verifier_rejects_a_tile_that_starts_with_its_fetch():
    first, second = build("ring", 2, 2).steps
    early = replace(build("ring", 2, 2), steps=(Step(first.tiles + second.tiles, first.fetches),))
    with pytest.raises(PlanError, match="before it has arrived"):
        verify(early)


def test_a_forward_plan_is_no_backward_plan():
    with pytest.raises(PlanError, match="home of its key shard"):
        verify(with_outputs(build("charm", 8, 4)), backward=True)


def test_remerge_pairs_devices_as_the_paper_does_and_flies_both_streams_together():
    steps = build("remerge", 8, 8).steps
    masks = {
        side: sorted(t.sender[0] for step in steps for t in step.fetches if t.target.side is side)
        for side in Side
    }
    assert masks == {Side.KEY: [1, 2, 4, 5], Side.QUERY: [3, 6, 7]}
    launches = [{transfer.target.side for transfer in step.fetches} for step in steps]
    assert all(Side.KEY in sides for sides in launches if Side.QUERY in sides)


def test_charm_fetches_the_next_visitor_behind_every_tile_and_keeps_keys_in_their_group():
    steps = transpose(build("charm", 12, 4)).steps
    group = np.arange(12) // 4
    crossing = [
        [t for t in s.fetches + s.returns if (group[t.sender] != group).any()] for s in steps
    ]
    assert all(transfer.source.side is Side.QUERY for step in crossing for transfer in step)
    halves, quarters = ([Span(i, i + 1, n) for i in range(n)] for n in (2, 4))
    assert [transfers[0].part for transfers in crossing[:6]] == halves + quarters


@pytest.mark.parametrize("name", ["charm", "queries/keys", "queries/ring"])
@pytest.mark.parametrize(("devices", "group"), [(4, 2), (8, 4), (16, 8), (12, 3), (32, 8)])
def test_every_result_returns_between_groups_behind_a_tile(name, devices, group):
    groups = np.arange(devices) // group
    for derive in (with_outputs, transpose):
        steps = derive(build(name, devices, group)).steps
        returns = [(index, t) for index, step in enumerate(steps) for t in step.returns]
        crossing = [(index, t) for index, t in returns if (groups[t.sender] != groups).any()]
        assert all(steps[index].tiles for index, _ in crossing)
        index, last = crossing[-1]
        assert last.part.of == {2: 1, 3: 1, 4: 2, 8: 3}[group]
        # Given enough tiles, one is left whose kernel merges what came.
        last_tile = max(index for index, step in enumerate(steps) if step.tiles)
        assert last_tile - index == (group == 8)


def test_ulysses_with_one_key_head_each_pipelines_the_query_heads():
    plan = schedules.build("keys/slices", Grid(tuple(range(16)), 8, slices=8, group_heads=4))
    verify_both(plan)
    node = np.arange(16) // 8
    for steps in (with_outputs(plan).steps, transpose(plan).steps):
        exposed = [t for step in steps if not step.tiles for t in step.fetches + step.returns]
        assert all((node[t.sender] == node).all() for t in exposed)
        # Half of the query heads come before the first tile, and half leave after the last.
        assert [t.source.cut.slices for t in exposed if t.source.side is Side.QUERY] == [16] * 14


def test_joined_pieces_travel_in_one_permute_only_if_all_take_one_route():
    def between_groups(plan):
        joins, node = Joins(plan), np.arange(8) // 4
        sent = (message for each in joins.fetches + joins.returns for message in each)
        return [m for m in sent if (node[m.transfer.sender] != node)[m.transfer.sender >= 0].any()]

    plan = build("keys/slices", 8, 4)
    assert [type(m.source) for m in between_groups(transpose(plan))] == [Joined] * 2
    needed = np.ones((8, 8), bool)
    needed[4:, 0] = False  # So each piece misses another device.
    assert [type(m.source) for m in between_groups(transpose(prune(plan, needed)))] == [Piece] * 8


def test_the_residents_last_tiles_hold_no_buffer_through_the_visits():
    plan = build("charm", 32, 8)
    for index, step in enumerate(plan.steps):
        for transfer in step.fetches:
            if (transfer.sender // 8 == np.arange(32) // 8).all():
                assert plan.last_read[transfer.target] - index <= 2


@pytest.mark.parametrize("size", range(2, 21))
def test_tasp_has_a_full_set_of_cycles_where_one_exists(size):
    found = cycles(size)
    arcs = [arc for cycle in found for arc in pairwise([*cycle, cycle[0]])]
    assert all(sorted(cycle) == list(range(size)) for cycle in found)
    assert len(set(arcs)) == len(arcs)
    assert len(found) == size - (2 if size in (4, 6) else 1)


@settings(deadline=None, derandomize=True)
@given(
    st.sampled_from(layouts.LAYOUTS),
    st.integers(1, 5),
    st.sampled_from([2, 6]),
    st.sampled_from([2, 4]),
    st.integers(0, 20),
    st.integers(0, 20),
    st.integers(-8, 8),
)
def test_visible_pairs_equal_a_count(layout, shards, queries, keys, left, right, offset):
    rows, columns = (layouts.positions(n * shards, layout, shards) for n in (queries, keys))
    behind = rows[:, None] + offset - columns
    counted = ((behind <= left) & (behind >= -right)).reshape(shards, queries, shards, keys)
    found = layouts.visible_pairs(layout, shards, queries, keys, left - offset, right + offset)
    np.testing.assert_array_equal(found, counted.sum((1, 3)))
