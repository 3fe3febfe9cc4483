import pytest

from cais_jax.dataflow import Operator, OperatorTile, Step, dependencies, optimise, sublayer


def test_a_band_is_loaded_while_the_next_is_reduced():
    assert optimise(sublayer(2)).steps == (
        Step(OperatorTile(0, 0), None, (OperatorTile(1, 0),)),
        Step(OperatorTile(0, 1), OperatorTile(2, 0), (OperatorTile(1, 1),)),
        Step(None, OperatorTile(2, 1), ()),
    )


def test_dependencies_follow_the_rows():
    needs = dependencies([Operator("a", "reduce", 3), Operator("b", "load", 2)])
    assert needs[OperatorTile(0, 2)] == ()
    assert needs[OperatorTile(1, 0)] == (OperatorTile(0, 0), OperatorTile(0, 1))
    assert needs[OperatorTile(1, 1)] == (OperatorTile(0, 1), OperatorTile(0, 2))


def test_a_long_chain_runs_every_tile_once_and_after_its_inputs():
    attention = Operator("attention", "local", 2, mixes_rows=True)
    order = optimise([*sublayer(4), attention, *sublayer(3), Operator("gelu", "local", 5)])
    assert len(order.needs[OperatorTile(3, 0)]) == 4
    done = []
    for step in order.steps:
        transfers = [tile for tile in (step.reduce, step.load) if tile]
        assert all(set(order.needs[tile]) <= set(done) for tile in transfers)
        done += transfers
        for tile in step.local:
            assert set(order.needs[tile]) <= set(done)
            done.append(tile)
    assert sorted(done) == sorted(order.needs)
    assert sum(bool(step.reduce and step.load) for step in order.steps) == 3 + 2


@pytest.mark.parametrize(("traffic", "tiles"), [("send", 1), ("load", 0)])
def test_bad_operators(traffic, tiles):
    with pytest.raises(ValueError, match=r"; (use|give) "):
        Operator("a", traffic, tiles)
