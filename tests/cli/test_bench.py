"""The benchmarks' checks and reports. Nothing here depends on how long anything takes."""

import dataclasses
from pathlib import Path

import jax
import pytest
from charm_cli import bench_attention, bench_tune, timing

import charm_jax
from charm_jax.kernels.pallas import tuning

ONCE = "--warmup 0 --iterations 1"
ATTENTION = f"bench attention {ONCE} --mesh seq=2 --batch 1 --heads 2 --head-dim 4"


def names(rows):
    return [(row["pass"], row["contender"]) for row in rows]


def test_attention(report):
    flags = "--length 16 --causal --layout zigzag --schedule ring,auto --plot p.svg --profile xprof"
    found = report(f"{ATTENTION} {flags}")
    assert found["hardware"].startswith("measured on CPU")
    ring, auto, *backward = found["rows"]
    assert ring["contender"] == "ring" and auto["contender"].startswith("auto = ")
    assert auto["speedup"] == pytest.approx(ring["ms"] / auto["ms"])
    assert [row["pass"] for row in backward] == ["backward"] * 2
    assert "modelled_ms" not in ring, "the default rates are a GPU's"
    assert Path("p.svg").stat().st_size
    (trace,) = Path("xprof").rglob("*.xplane.pb")
    assert b"ring backward" in trace.read_bytes()


@pytest.mark.parametrize("length", [16, 1600], ids=["checked whole", "checked on a sample"])
def test_a_wrong_gradient_is_never_timed(command, monkeypatch, length):
    def wrong(query, key, value, **options):
        key = 1.001 * key - jax.lax.stop_gradient(0.001 * key)
        return charm_jax.dot_product_attention(query, key, value, **options)

    monkeypatch.setattr(bench_attention, "dot_product_attention", wrong)
    status, out, errors = command(f"{ATTENTION} --length {length} --schedule ring")
    assert (status, out) == (1, "")
    assert "ring is off the float64 reference by 0.001" in errors


def test_kernel(report):
    flags = "--length 32 --heads 2 --head-dim 8 --causal --contenders jax.nn,xla --shards 2"
    rows = report(f"bench kernel {ONCE} {flags}")["rows"]
    assert [row["contender"] for row in rows] == ["jax.nn", "xla"] * 2 + ["one call", "2 tiles"] * 2


def test_matmul(report):
    rows = report(f"bench matmul {ONCE} --mesh tensor=2 --tokens 8 --width 4 --hidden 8")["rows"]
    passes = [(p, mode) for p in ("forward", "backward") for mode in ("barrier", "overlap")]
    assert names(rows) == passes * 3


def test_train(report):
    flags = "--mesh seq=2,tensor=2 --batch 2 --length 32 --schedule charm"
    rows = report(f"bench train {ONCE} {flags}")["rows"]
    assert names(rows) == [("step", "charm, barrier"), ("step", "charm, overlap")]


def test_contenders_take_turns_and_warm_up_is_not_counted():
    calls = []
    contenders = [timing.Contender(name, "", lambda n=name: calls.append(n)) for name in "ab"]
    timing.race(contenders, warmup=1, iterations=2)
    assert "".join(calls) == "ababab" and len(contenders[0].seconds) == 2


def test_tuning_combines_each_kernels_fastest_blocks():
    def seconds(kernel, options):
        return {} if kernel == "key_gradient" else {o: -i for i, o in enumerate(options)}

    options = tuning.candidates(128)
    last = {name: getattr(options[name][-1], name) for name in ("forward", "query_gradient")}
    expected = dataclasses.replace(tuning.default(128), **last)
    assert bench_tune.fastest(128, "hopper", seconds) == expected != tuning.default(128)
