import itertools
import json
from pathlib import Path

import pytest

from charm_jax import Topology, estimate, schedules

SHAPE = {"devices": 8, "batch": 2, "length": 8192, "heads": 8, "kv_heads": 2, "head_dim": 64}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SHAPE.items())


def test_the_table_ranks_what_estimate_gives(report):
    Path("cluster.toml").write_text('preset = "h20"\ngroup_size = 4\n')
    rows = report(f"plan {FLAGS} --topology cluster.toml --causal --memory-limit 3e7")["rows"]
    assert len(rows) == len(schedules.NAMED) + 1
    assert [row["relative_time"] for row in rows] == sorted(row["relative_time"] for row in rows)
    assert {row["fits"] for row in rows} == {True, False}
    for row in rows:
        name = row["schedule"].removeprefix("auto = ")
        found = estimate(name, Topology.preset("h20", group_size=4), **SHAPE, is_causal=True)
        assert row["backward_ms"] == pytest.approx(1e3 * found.backward_seconds)
        assert row["fits"] or name == row["schedule"]


def test_the_picture_and_the_trace(command):
    line = f"plan {FLAGS} --topology 4 --schedule ring --plot p.png --trace t.json"
    status, out, _ = command(line)
    assert status == 0 and "(modelled)" in out
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    bars = [e for e in json.loads(Path("t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    seconds = estimate("ring", Topology(4), **SHAPE).seconds
    assert max(bar["ts"] + bar["dur"] for bar in bars) == pytest.approx(1e6 * seconds, abs=0.01)
    bars.sort(key=lambda bar: (bar["tid"], bar["ts"]))
    for first, second in itertools.pairwise(bars):  # Perfetto drops slices that overlap in part.
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"] + 1e-6
