"""``charm-jax switch``, as a user runs it."""

import functools
import json

import pytest
from charm_cli._base import flags
from charm_cli.switch import paper, plots

import cais_jax
from cais_jax.simulator.paper import checks, evaluation, published, testbed

SMALL = "switch --hidden 512 --ffn 2048 --length 512 --batch 2 --phase L1"


def test_a_sweep_gives_what_simulate_does(command):
    status, out, _ = command(
        f"{SMALL} --system cais,t3 --link-rate 100 --set coordinated=false --sweep gpus=2,4 --json"
    )
    runs = json.loads(out)
    assert status == 0
    assert [(r["gpus"], r["system"]) for r in runs] == [
        (2, "cais"),
        (2, "t3"),
        (4, "cais"),
        (4, "t3"),
    ]
    direct = cais_jax.simulate(
        cais_jax.Workload(512, 2048, 32, 512, 2),
        "cais",
        phase="L1",
        gpus=4,
        hardware=cais_jax.Hardware(link_rate=100e9),
        switch=cais_jax.Switch(coordinated=False),
    )
    assert (runs[2]["seconds"], runs[2]["counters"]) == (direct.seconds, vars(direct.counters))


def test_a_table_of_every_system_and_a_trace(command, tmp_path):
    _, out, _ = command(f"{SMALL} --system all")
    assert all(word in out for word in ("fuselib-nvls", "time over tp-nvls", "Modelled"))
    assert command(f"{SMALL} --trace run.json")[0] == 0
    assert json.loads((tmp_path / "run.json").read_text())["traceEvents"]


@pytest.fixture
def tiny_paper(monkeypatch):
    models = {"tiny": cais_jax.Workload(128, 512, 8, 1024, 1)}
    # A model this small is all latency, so no link rate would give the paper's ratio.
    monkeypatch.setattr(testbed.Testbed, "calibrated_rate", lambda _: 100e9)
    assumed = {"launch_seconds": (1e-6, 1e-5), "timeout": (1e-5,), "tiles": (1,)}
    monkeypatch.setattr(checks, "ASSUMED", assumed)
    monkeypatch.setattr(checks, "all_reduce_bandwidth", lambda *_: 1e9)  # It has a test of its own.
    monkeypatch.setattr(paper, "Testbed", functools.partial(testbed.Testbed, workloads=models))


@pytest.mark.slow
def test_the_paper_stands_beside_both_runs(command, tmp_path, tiny_paper):
    status, out, _ = command("switch --paper --json --out figures --workers 1")
    studies = json.loads(out)
    assert status == 0
    assert list(studies) == list(evaluation.STUDIES)
    compared = [row for row in studies["speedups"] if row["paper"]]
    assert len(compared) == 3 * len(published.SPEEDUPS)
    assert all(row["stated"] > 0 and row["calibrated"] > 0 for row in compared)
    gains = {(row["parameter"], row["value"]): row["sp-nvls"] for row in studies["sensitivity"]}
    assert gains["launch_seconds", "1e-06"] < gains["launch_seconds", "1e-05"]
    assert json.loads((tmp_path / "figures/scaling.json").read_text()) == studies["scaling"]
    drawn = {path.stem for path in (tmp_path / "figures").glob("*.png")}
    assert drawn == (set(plots.DRAWINGS) if flags.can_plot() else set())


@pytest.mark.slow
def test_two_workers_give_what_one_does(command, tiny_paper):
    one, two = (command(f"switch --paper --study table --json --workers {n}") for n in (1, 2))
    assert one[:2] == two[:2] and len(json.loads(two[1])["table"]) == 7


def test_only_a_changed_model_is_custom(command):
    _, out, _ = command("switch --phase decode --system sp-ring --sweep ffn=11264,1024 --json")
    named, custom = json.loads(out)
    assert (named["workload"], custom["workload"], custom["hidden"]) == ("llama-7b", "custom", 4096)
    _, out, _ = command(f"{SMALL} --hardware h100")
    assert "custom" in out and "llama" not in out


def test_without_matplotlib(command, monkeypatch, tiny_paper):
    monkeypatch.setattr(flags, "can_plot", lambda: False)
    status, out, err = command("switch --paper --study utilisation --workers 1")
    assert (status, "cais-partial" in out, ".[plot]" in err) == (0, True, True)
    status, _, err = command(f"{SMALL} --plot times.png")
    assert (status, ".[plot]" in err) == (2, True)


@pytest.mark.parametrize("options", ["--system cais,t3", "--sweep entries=64,320"])
def test_plots(command, tmp_path, options):
    pytest.importorskip("matplotlib")
    assert command(f"{SMALL} {options} --plot times.svg")[0] == 0
    assert "modelled time" in (tmp_path / "times.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--entries 0", "try entries=320"),
        ("--system nccl", "use one of tp-nvls"),
        ("--sweep gpus=8,4096", "from 2 to 72"),
        ("--system t3,overlap --entries 64", "no effect on t3, overlap; drop it, or use cais"),
        ("--system cais-base --sweep coordinated=true,false", "use cais, or turn on one"),
        ("--set throttle=false --set throttle_window=2", "set throttle=true"),
        ("--set collective_sms=4", "use coconet"),
        ("--system sp-ring --set nvls_pieces=4", "ends in -nvls"),
        ("--hidden 16", "use at most 16 heads"),
        ("--hardware tpu", "use one of paper, h100"),
        ("--paper --workers 0", "from 1 to 64"),
        ("--sweep gpus", "write NAME=VALUE"),
        ("--set colour=red", "unknown setting 'colour'"),
        ("--set throttle=maybe", "give true or false"),
        ("--gpus 4 --sweep gpus=2,8", "given twice"),
        ("--link-rate 450e9", "is in GB/s"),
        ("--system all --sweep seed=" + ",".join(map(str, range(20))), "the limit is 256"),
        ("--system all --trace run.json", "records one run"),
        ("--trace missing/run.json", "a folder that exists"),
        ("--plot times.txt", ".png"),
        ("--paper --gpus 4", "--gpus does not apply"),
        ("--paper --study area", "unknown study"),
        ("--paper --calibrate-on cais", "use sp-nvls or tp-nvls"),
        ("--out figures", "needs --paper"),
    ],
)
def test_a_mistake_is_one_line(command, tmp_path, line, message):
    status, out, err = command(f"switch {line}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())
