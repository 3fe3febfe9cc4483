"""``train --topology``, and sizing a cluster that is not here."""

from pathlib import Path

import pytest
from charm_cli.runtime import devices
from charm_cli.train import setup
from charm_cli.train.options import TrainOptions, read_options

from charm_jax import Topology, estimate
from charm_jax.cluster import absent_gpus


def topology(**options):
    given = TrainOptions(**options)
    return setup._parallelism(given, devices.make_mesh(devices.parse_mesh(given.mesh))).topology


def test_a_topology_is_a_preset_a_size_or_a_file(tmp_path):
    assert topology(mesh="seq=16", topology="h20") == Topology.preset("h20")
    assert topology(mesh="seq=4,tensor=4", topology="h20").group_size == 2
    assert topology(mesh="seq=8", topology="l20", group_size=2).inside_rate == 24e9
    assert topology(mesh="seq=8", topology="2") == Topology(2)
    saved = Topology(2, between_rate=1e9)
    saved.save(tmp_path / "cluster.toml")
    for written, expected in (
        ('"cluster.toml"', saved),
        ("4", Topology(4)),
        ('"h100"', Topology(4)),
    ):
        (tmp_path / "run.toml").write_text(f"mesh = 'seq=4'\ntopology = {written}")
        assert topology(**read_options(tmp_path / "run.toml")) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--topology nowhere.toml", "no file and no preset"),
        ("--topology 3 --mesh seq=4", "--topology 3 does not divide"),
        ("--topology 0", "--topology 0"),
        ("--topology 2 --group-size 2", "keep one"),
        ("--remat-policy all", "--remat-policy all is unknown; choose from auto, save_all"),
        ("--no-remat --remat-policy offload", "--no-remat and --remat-policy both"),
        ("--gpu h100", "--gpu does nothing without --dry-run"),
        ("--dry-run --gpu v100", "unknown GPU 'v100'"),
        ("--dry-run --gpu h100 --mesh seq=12", "nodes of 8"),
        ("--dry-run --gpu h100 --topology measure", "not here"),
        ("--dry-run --gpu h100", "pip install jax-cuda13-plugin"),
    ],
)
def test_mistakes(command, monkeypatch, flags, message):
    monkeypatch.setattr(absent_gpus, "_plugin", lambda: None)
    status, out, errors = command(f"train {flags}")
    assert (status, out, errors.count("\n")) == (2, "", 1) and message in errors


@pytest.mark.h100
def test_a_cluster_is_sized_without_a_gpu(report):
    Path("text.txt").write_text("some text " * 1000)
    flags = "--mesh data=4,seq=4 --batch 4 --length 1024 --schedule ring --data text.txt"
    found = report(f"train --dry-run --gpu h100 {flags}")
    assert (found["devices"], found["dtype"], found["kernel"]) == (16, "bfloat16", "pallas")
    assert found["fits"] and 0 < found["memory_bytes_per_device"] < found["usable_bytes_per_device"]
    assert (found["remat_policy"], found["host_bytes_per_device"]) == ("save_matmuls", 0)
    sizes = {"batch": 1, "length": 1024, "heads": 4, "kv_heads": 2, "head_dim": 64}
    call = estimate("ring", Topology(4), devices=4, **sizes, is_causal=True, layout="zigzag")
    assert found["modelled_attention_ms_per_step"] == pytest.approx(2e3 * call.seconds, rel=1e-2)
