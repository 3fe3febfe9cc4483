import cases
import jax
import pytest
from charm_cli import doctor_checks, measure

from charm_jax import Topology, schedules
from charm_jax.kernels import xla_block
from charm_jax.planner.links import Links
from charm_jax.topology import Placement


@pytest.mark.slow
def test_one_device_drives_whole_plans_and_saves_its_topology(report):
    rows = report("doctor --mesh seq=1 --save-topology here.toml")["rows"]
    assert {row["result"].split(":")[0] for row in rows} == {"ok", "skipped"}
    checked = [row["what"] for row in rows if row["check"] == "schedule"]
    assert checked == [f"{name}, 8 shards on one device" for name in schedules.NAMED]
    assert Topology.load("here.toml").forward_flops < Topology(1).forward_flops


def test_a_faulty_kernel_fails_and_the_other_checks_go_on(command, monkeypatch):
    backward = xla_block.backward

    def faulty(tile, *arguments, **options):
        if tile.query.dtype == "bfloat16":
            raise RuntimeError("no such instruction")
        sums = backward(tile, *arguments, **options)
        return sums._replace(key=1.01 * sums.key)

    monkeypatch.setattr(xla_block, "backward", faulty)
    for skipped in ("_schedules", "_speed"):
        monkeypatch.setattr(doctor_checks, skipped, lambda mesh: [])
    monkeypatch.setattr(doctor_checks, "_features", lambda attend: {})
    jax.clear_caches()
    try:
        status, out, _ = command("doctor --mesh seq=1")
    finally:
        jax.clear_caches()
    assert status == 1
    assert "FAILED: off by" in out and "FAILED: RuntimeError: no such instruction" in out


@pytest.mark.parametrize(("sharing", "swap"), [(1, 2.0), (2, 1.0), (4, 1.0)])
def test_measuring_recovers_a_known_clusters_links(monkeypatch, sharing, swap):
    known = Topology(4, between_rate=3e9, devices_per_uplink=sharing, swap_slowdown=swap)
    links = Links(Placement(known, 8))

    def link(probe, route):
        return 1e15 / max(links.seconds(links.load([(route, 10**15)]))), 1e-5

    monkeypatch.setattr(measure._Probe, "link", link)
    monkeypatch.setattr(measure._Probe, "kernel", lambda probe: {})
    monkeypatch.setattr(measure._Probe, "interference", lambda *arguments: 0.5)
    found = measure.measure(cases.mesh(data=1, seq=8, tensor=1), Topology(4))
    assert found.devices_per_uplink == sharing
    assert (found.between_rate, found.swap_slowdown) == pytest.approx((3e9, swap))
