import json
import re
import threading

import cases
import fake_gpus
import jax
import numpy as np
import plain_cudnn
import pytest
from charm_cli.doctor import checks
from charm_cli.runtime import devices, measure
from charm_cli.runtime.timing import WrongResult

from charm_jax import Topology, dot_product_attention, schedules
from charm_jax._base.compat import JAX_VERSION, cudnn
from charm_jax.cluster.topology import Grouping
from charm_jax.kernels import xla_block
from charm_jax.planner.links import Links


@pytest.mark.slow
def test_one_device_drives_whole_plans_and_saves_its_topology(report):
    rows = report("doctor --mesh seq=1 --save-topology here.toml")["rows"]
    assert {row["result"].split(":")[0] for row in rows} == {"ok", "skipped"}
    checked = [row["what"] for row in rows if row["check"] == "schedule"]
    assert checked == [f"{name}, 8 shards on one device" for name in schedules.NAMED]
    assert Topology.load("here.toml").forward_flops < Topology(1).forward_flops


def test_a_check_is_named_before_it_starts_and_the_rest_follow_a_failure(
    command, monkeypatch, capsys
):
    listed = checks.all_checks
    printed = []

    def crash():
        printed.append(capsys.readouterr().out)
        raise RuntimeError("no such instruction\nand a long trace")

    def all_checks(mesh):
        yield checks.Check("kernel", "first", lambda: {"error": 0.5})
        yield checks.Check("kernel", "second", crash)
        yield from (check for check in listed(mesh) if "xla, float32, heads" in check.what)

    backward = xla_block.backward

    def faulty(*arguments, **options):
        sums = backward(*arguments, **options)
        return sums._replace(key=1.01 * sums.key)

    monkeypatch.setattr(xla_block, "backward", faulty)
    monkeypatch.setattr(checks, "all_checks", all_checks)
    jax.clear_caches()
    try:
        status, out, _ = command("doctor --mesh seq=1")
    finally:
        jax.clear_caches()
    assert re.search(r"first +ok, error 0.5\nkernel +second +$", printed[0])
    assert out.startswith("FAILED: RuntimeError: no such instruction\nkernel")
    assert "FAILED: it is off the float64 reference by 0.01" in out
    assert status == 1 and "2 of 3 checks FAILED" in out


def test_a_check_that_hangs_is_given_up_and_the_process_ends(command, monkeypatch):
    released, statuses = threading.Event(), []
    stuck = checks.Check("nvlink", "stuck", released.wait, seconds=0.01)
    other = checks.Check("kernel", "other", dict)
    monkeypatch.setattr(checks, "all_checks", lambda mesh: [stuck, other])
    monkeypatch.setattr("os._exit", statuses.append)
    _, out, _ = command("doctor --mesh seq=1")
    released.set()
    assert re.search(r"other +ok\nnvlink +stuck +FAILED: it hangs", out) and statuses == [1]


def test_json_stays_pure_while_progress_shows(command):
    status, out, errors = command("doctor --mesh seq=1 --only main --json")
    assert status == 0 and [row["check"] for row in json.loads(out)["rows"]] == ["main"] * 2
    assert errors.count("skipped: it needs") == 2


@pytest.mark.parametrize(
    ("card", "pallas", "cudnn"),
    [
        ("H200", True, True),
        ("A100", JAX_VERSION >= (0, 12, 1), True),
        ("B200", True, True),
        ("5090", JAX_VERSION >= (0, 12, 1), True),
        *((card, False, False) for card in ("V100", "T4", "MI300X")),
    ],
)
def test_the_main_kernel_comes_first_and_what_a_gpu_lacks_is_skipped(
    monkeypatch, card, pallas, cudnn
):
    monkeypatch.setattr(devices, "on_cpu", lambda mesh: False)
    with fake_gpus.posing_as(card):
        listed = list(checks.all_checks(cases.mesh(data=1, seq=1, tensor=1)))
    assert [check.what for check in listed[:2]] == [
        f"{name}, bfloat16, causal, 2 x 4096, 16/16 heads of 128" for name in ("pallas", "cudnn")
    ]
    for name, runs in (("pallas", pallas), ("cudnn", cudnn), ("xla", True)):
        assert {check.skip is None for check in listed if check.what.startswith(name)} == {runs}
    assert [check.skip for check in listed if "decoding" in check.what] == [None]


@pytest.mark.slow
def test_the_checks_of_cudnn_pass_its_contract_and_catch_a_residual_in_base_two(monkeypatch):
    def results():
        jax.clear_caches()
        with fake_gpus.posing_as("H100"):
            listed = checks.all_checks(cases.mesh(data=1, seq=1, tensor=1))
            return [
                x.run()["result"][:6] for x in listed if x.what.startswith("cudnn, bfloat16, t")
            ]

    def in_base_two(*arguments):
        out, lse = plain_cudnn.forward(*arguments)
        return out, lse / np.log(2)

    monkeypatch.setattr(cudnn, "backward", plain_cudnn.backward)
    for forward, result in ((plain_cudnn.forward, "ok"), (in_base_two, "FAILED")):
        monkeypatch.setattr(cudnn, "forward", forward)
        assert results() == [result]
    jax.clear_caches()


@pytest.mark.slow
def test_a_mask_from_functions_is_checked():
    assert checks._mask_from_functions(dot_product_attention)["error"] < 1e-2


def test_decoding_fails_if_slots_past_the_cache_are_read():
    def careless(query, key, value, is_causal, query_offset):
        return jax.nn.dot_product_attention(
            *(x.astype("float32") for x in (query, key, value)),
            key_value_seq_lengths=query_offset + 1,
        )

    mesh = cases.mesh(data=1, seq=1, tensor=1)
    assert checks._decoding(mesh, dot_product_attention)["error"] < 1e-2
    with pytest.raises(WrongResult, match="by inf"):
        checks._decoding(mesh, careless)


@pytest.mark.parametrize(("sharing", "swap"), [(1, 2.0), (2, 1.0), (4, 1.0)])
def test_measuring_recovers_a_known_clusters_links(monkeypatch, sharing, swap):
    known = Topology(4, between_rate=3e9, devices_per_uplink=sharing, swap_slowdown=swap)
    links = Links(Grouping(known, 8))

    def link(probe, route):
        return 1e15 / max(links.seconds(links.load([(route, 10**15)]))), 1e-5

    monkeypatch.setattr(measure._Probe, "link", link)
    monkeypatch.setattr(measure._Probe, "kernel", lambda probe: {})
    monkeypatch.setattr(measure._Probe, "interference", lambda *arguments: 0.5)
    found = measure.measure(cases.mesh(data=1, seq=8, tensor=1), Topology(4))
    assert found.devices_per_uplink == sharing
    assert (found.between_rate, found.swap_slowdown) == pytest.approx((3e9, swap))
