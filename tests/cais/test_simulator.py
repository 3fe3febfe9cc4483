"""The simulator against closed forms, conservation laws, finer packets and the Pallas kernel."""

import dataclasses
import functools
import json
import subprocess
import sys
from collections import deque
from pathlib import Path
from typing import get_args

import jax
import numpy as np
import pytest

import cais_jax
from cais_jax import Counters, Hardware, Switch, Workload, simulate
from cais_jax.simulator import baselines, cais, collectives, engine, ports, streams
from cais_jax.simulator.engine import TICK
from cais_jax.simulator.machine import Machine
from cais_jax.simulator.paper import published, testbed
from cais_jax.simulator.run import prepare
from cais_jax.simulator.systems import SYSTEMS, SystemName
from cais_jax.simulator.workloads import PHASES, WORKLOADS, Phase, WorkloadName
from cais_jax.switch import arrivals, merge_kernel, rules

SMALL = Workload(hidden=1024, ffn=4096, heads=16, length=1024, batch=2)
MEDIUM = dataclasses.replace(SMALL, batch=8)
WIRE = 144 / 128  # Bytes on a link for each byte of payload.
SMALL_BYTES = 2048 * 1024 * 2
STEADY = Switch(skew=0, jitter=0)
SLOW = Hardware(link_rate=100e9)


def problem_of(workload, system="t3", **options):
    return prepare(workload, system, "L1", **options).problems["L1"]


def test_a_lone_transfer():
    machine = Machine(problem_of(SMALL, gpus=2))
    arrived = {}
    ring = collectives.RingGather(machine, lambda gpu, _: arrived.update({gpu: machine.clock.now}))
    ring.offer(0, 0)
    machine.clock.run()
    # Two hops, the block's 256 lines over four switches, and one line's wait in the switch.
    assert arrived[1] * TICK == pytest.approx(500e-9 + (64 + 1) * 144 / (450e9 / 4), rel=1e-5)


@pytest.mark.parametrize("gpus", [2, 4, 8])
def test_a_ring_all_reduce(gpus):
    hardware = Hardware(launch_seconds=0)
    machine = Machine(problem_of(MEDIUM, gpus=gpus, switch=STEADY, hardware=hardware))
    baselines._Stage(machine).reduce("all-reduce", baselines._all_reduce(nvls=False))
    ideal = 2 * (gpus - 1) / gpus * 4 * SMALL_BYTES * WIRE / 450e9
    assert ideal < machine.outcome().seconds < ideal + 0.51e-6


@pytest.mark.parametrize(("algorithm", "slack"), [("ring", 0.05), ("nvls", 0.15)])
def test_the_h100_preset_against_real_all_reduces(algorithm, slack):
    modelled = baselines.all_reduce_bandwidth(Hardware.preset("h100"), algorithm == "nvls")
    assert modelled == pytest.approx(published.H100_ALL_REDUCE[algorithm], rel=slack)


@pytest.mark.parametrize("system", ["sp-ring", "t3", "cais"])
def test_decoding_takes_as_long_as_reading_the_weights_and_the_cache(system):
    model = dataclasses.replace(SMALL, kv_heads=8)
    hardware = Hardware(sms=16, memory_rate=1e9)
    result = simulate(model, system, phase="decode", gpus=4, hardware=hardware, switch=STEADY)
    weights, cache = 1024 * (3 * 1024 + 2 * 4096), 2 * 1024 * 2 * 512
    assert result.parts["attention"] == pytest.approx(2 * cache / 4 / 1e9, rel=0.01)
    assert result.seconds == pytest.approx(2 * (weights + cache) / 4 / 1e9, rel=0.03)


def test_each_column_tile_loads_again_what_it_does_not_share():
    once, twice, always = (
        simulate(SMALL, "cais", phase="L1", hardware=Hardware(link_rate=100e9, reuse=reuse))
        for reuse in (None, 2, 1)
    )
    assert [run.counters.loads / once.counters.loads for run in (twice, always)] == [2, 4]
    assert always.counters.reductions == once.counters.reductions
    assert once.seconds < twice.seconds < always.seconds


def test_72_gpus():
    model = dataclasses.replace(SMALL, batch=1)
    result = simulate(model, "cais", phase="L1", gpus=72)
    assert result.counters.loads == 71 * result.counters.home_reads > 0
    assert result.seconds > max(result.compute_seconds, result.link_seconds)


def test_a_setting_without_effect_is_reported():
    with pytest.warns(UserWarning, match="coordinated has no effect on cais-base.*use cais"):
        simulate(SMALL, "cais-base", phase="L1", switch=Switch(coordinated=False))


@pytest.mark.parametrize("system", ["sp-nvls", "t3", "overlap", "nvlink", "cais-base", "cais"])
@pytest.mark.filterwarnings("ignore:collective_sms has no effect")
def test_a_compute_bound_layer(system):
    hardware = Hardware(sms=2, collective_sms=0, sm_flops=1e11, memory_rate=1e18, link_rate=1e14)
    result = simulate(SMALL, system, gpus=4, hardware=hardware, switch=STEADY)
    gemms = 3 * 2 * 2048 * 1024 * (4 * 1024 + 2 * 4096)
    attention = 3.5 * 2 * 2048 * 1024 * 1024
    ideal = (gemms + attention) / 4 / (2 * 0.7e11)
    assert result.compute_seconds == pytest.approx(ideal)
    assert result.seconds == pytest.approx(ideal, rel=1e-3)


# Payloads each way over all GPUs, and headers of requests each way, in units of the activations.
RING, NVLS = (14, 14, 0, 0), (8 + 1, 1 + 7, 1, 8)
TRAFFIC = {
    **dict.fromkeys(["tp-ring", "sp-ring", "coconet", "fuselib", "t3", "overlap"], RING),
    **{name: NVLS for name in SYSTEMS if name.endswith("nvls")},
    "overlap-f32": (21, 21, 0, 0),
    "nvlink": (14, 14, 7, 7),
    **dict.fromkeys(["cais", "cais-partial"], (7 + 1, 1 + 7, 7, 1)),
}


@pytest.mark.parametrize("hardware", [Hardware(), SLOW], ids=["stated", "slow"])
@pytest.mark.parametrize("system", SYSTEMS)
def test_bytes_are_conserved_and_no_bound_is_beaten(system, hardware):
    result = simulate(SMALL, system, phase="L2", hardware=hardware)
    assert result.seconds > max(result.compute_seconds, result.link_seconds)
    assert 0 < result.link_utilisation <= result.link_occupancy < 1
    moved = result.bytes_to_switch, result.bytes_from_switch
    if system in TRAFFIC:
        payloads, requests = np.reshape(TRAFFIC[system], (2, 2))
        assert moved == pytest.approx(SMALL_BYTES * (payloads * WIRE + requests / 8), rel=1e-4)
    if c := result.counters:
        assert c.loads == c.reductions == 7 * SMALL_BYTES // 128
        assert c.requests == c.merges + c.home_reads + c.home_writes
        up = c.bytes_to_switch * WIRE + 16 * c.loads
        down = c.bytes_from_switch * WIRE + 16 * c.home_reads
        assert moved == pytest.approx((up, down), rel=1e-4)


@pytest.mark.parametrize(
    ("system", "gpus", "coordinated"),
    [("cais", 2, True), ("cais", 3, False), ("cais", 8, True), ("cais-base", 8, True)],
)
def test_a_table_of_one_entry_finishes(system, gpus, coordinated):
    result = simulate(SMALL, system, phase="L1", gpus=gpus, switch=Switch(1, coordinated))
    assert result.counters.peak_entries == 1
    assert result.link_seconds < result.seconds < 1e-3


@pytest.mark.parametrize("system", ["tp-nvls", "t3", "cais-base", "cais"])
def test_one_switch_and_coarse_packets_give_the_same_time(system):
    tiny = Workload(hidden=512, ffn=8192, heads=8, length=1024, batch=1)
    timing = {"skew": 2e-6} | ({"timeout": 5e-6} if "cais" in system else {})
    # Without coordination, which requests meet is a matter of chance, so one seed says little.
    seeds = (0, 1) if system == "cais-base" else (0,)
    run = functools.partial(simulate, tiny, system, phase="L1", gpus=4, hardware=SLOW)
    coarse, exact = (
        sum(run(switch=Switch(seed=seed, **timing), packet_bytes=size).seconds for seed in seeds)
        for size in (None, 128)
    )
    assert coarse == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("system", ["sp-nvls", "cais"])
def test_extrapolation_is_close_to_the_whole_run(system):
    model = dataclasses.replace(SMALL, batch=24)
    whole = simulate(model, system, phase="L1", hardware=SLOW)
    sample = simulate(model, system, phase="L1", hardware=SLOW, budget=6400)
    assert sample.sampled < 0.4 < whole.sampled == 1
    assert sample.seconds == pytest.approx(whole.seconds, rel=0.05)
    assert sample.bytes_to_switch == pytest.approx(whole.bytes_to_switch)


class RecordingPort(ports.Port):
    """Logs its requests as rows of `arrivals.Requests`, for the emulation to replay."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.requests, self.fetching = [], deque()

    def request(self, event, source, address):
        self.requests.append([self.clock.now, event, source, address, self.clock.now, 0])
        super().request(event, source, address)

    def _act(self, firings):
        self.fetching += (self.requests[-1] for rule, _, _ in firings if rule.fetch)
        super()._act(firings)

    def _returned(self, *fetch):
        self.fetching.popleft()[-2] = self.clock.now  # A link keeps its loads in order.
        super()._returned(*fetch)


def test_a_simulated_trace_gives_the_same_counters_in_the_pallas_kernel(monkeypatch):
    monkeypatch.setattr(streams, "Port", RecordingPort)
    switch = Switch(6, coordinated=False, line_bytes=1024, switches=2, skew=3e-6, timeout=1e-6)
    tiny = Workload(hidden=256, ffn=512, heads=4, length=1024, batch=1)
    problem = problem_of(tiny, "cais", gpus=4, switch=switch, packet_bytes=1024, record=True)
    pipeline = cais.Pipeline(problem, channels=True)
    simulated = pipeline.run().counters
    kernel = jax.jit(merge_kernel.MergeKernel(4, switch.entries, engine.ticks(switch.timeout)))
    emulated = Counters()
    for home in range(4):
        rows = [row for port in pipeline.fabric.ports if port.home == home for row in port.requests]
        queue, ends = arrivals.queued(arrivals.Requests(*np.array(rows).T), switch.switches)
        served = kernel(queue, ends, {}, {})
        emulated += rules.tally(served.fired, served.peak, switch.line_bytes)
    assert emulated == simulated
    assert min(vars(simulated).values()) > 0


def test_virtual_channels_let_requests_pass_a_backlog():
    def arrival(kind):
        clock, times = engine.Clock(), []
        link = kind(clock, record=False)
        for _ in range(10):
            link.send(1, 100, 100, lambda: None, ())
        for _ in range(5):
            link.send(0, 10, 10, lambda: times.append(clock.now), ())
        clock.run()
        assert link.free == 1050
        return times[-1]

    assert (arrival(engine.Link), arrival(engine.VirtualChannelLink)) == (1050, 250)


def test_coordination_shrinks_the_table():
    def needed(coordinated):
        switch = Switch(10**6, coordinated, timeout=0.1)
        counters = simulate("mega-gpt-4b", "cais", phase="L1", switch=switch).counters
        assert counters.home_reads * 7 == counters.loads
        return counters.peak_bytes

    assert needed(True) <= 0.2 * needed(False)


def test_a_tighter_throttle_needs_a_smaller_table():
    def needed(window):
        options = {"hardware": Hardware(throttle_window=window), "switch": Switch(10**6)}
        return simulate(MEDIUM, "cais", phase="L1", **options).counters.peak_bytes

    assert needed(1) < needed(6)


def test_utilisation_rises_with_the_optimiser_and_with_channels():
    systems = ("cais-base", "cais-partial", "cais")
    base, partial, full = (
        simulate(MEDIUM, system, phase="L1", hardware=SLOW).link_utilisation for system in systems
    )
    assert base < partial < full


def test_the_optimisers_order_is_what_is_timed():
    paired, in_turn = (
        simulate(MEDIUM, "cais", phase="L1", hardware=SLOW, tiles=tiles) for tiles in (None, 1)
    )
    assert paired.seconds < 0.8 * in_turn.seconds


def test_runs_repeat_and_depend_on_the_seed():
    first, again, other = (
        simulate(SMALL, "cais-base", phase="L1", switch=Switch(seed=seed), record=True)
        for seed in (0, 0, 1)
    )
    assert first == again != other


def test_layers_multiply_and_the_meter_is_told():
    meter = cais_jax.Meter()
    one = simulate(SMALL, "cais", phase="inference")
    deep = dataclasses.replace(SMALL, layers=3)
    three = simulate(deep, "cais", phase="prefill", switch=Switch(meter=meter))
    assert list(one.parts) == ["attention", "L1", "L2"]
    assert three.seconds == pytest.approx(3 * one.seconds)
    assert meter.read() == sum([one.counters] * 3, Counters())


def test_the_timeline_adds_up(tmp_path):
    result = simulate(SMALL, "cais", phase="prefill", record=True)
    edges, up, _ = result.link_trace(50)
    assert up @ np.diff(edges) * 450e9 * 8 == pytest.approx(result.bytes_to_switch)
    result.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert max(s["ts"] + s["dur"] for s in spans) == pytest.approx(result.seconds * 1e6)
    assert sum(s["name"] == "gemm-rs" for s in spans) == 2 * SMALL_BYTES // 32768
    # 16 strips of 128 rows, by 4 column tiles. L2 has only 3, which narrow to fill 66 SMs.
    assert sum(s["name"] == "ag-gemm" for s in spans) == 2 * 16 * 4
    with pytest.raises(ValueError, match="record=True"):
        simulate(SMALL, "cais", phase="L1").link_trace()


def test_the_calibrated_rate_is_near_the_one_worked_by_hand():
    """LLaMA-7B's prefill under sp-nvls, as bytes over 1.6 times the arithmetic's time."""
    tokens, length, hidden, ffn = 3 * 3072, 3072, 4096, 11264
    flops = 2 * tokens * hidden * (4 * hidden + 2 * ffn + length) / 8
    activations = 2 * tokens * hidden
    compute = flops / (0.7 * 989e12 / 2) + 2 * 4 * activations / 8 / (3.35e12 / 2)
    # In each of two sub-layers a GPU sends all its rows to be summed and receives 7/8 of them.
    sent = 2 * (1 + 7 / 8) * activations * (128 + 16) / 128
    least = sent / (1.6 * compute)
    # Launches, skew and ragged last waves count as communication too, so the links need more.
    assert least < testbed.Testbed().calibrated_rate() < 1.15 * least


def test_the_model_never_reads_the_published_figures():
    folder = Path(cais_jax.__file__).parent
    readers = [
        path.parent.name
        for path in folder.rglob("*.py")
        if any("import" in line and "published" in line for line in path.read_text().splitlines())
    ]
    assert set(readers) == {"paper"}


def test_simulating_starts_no_backend_and_leaves_the_collector_on():
    program = (
        "import cais_jax, gc, jax\n"
        "cais_jax.simulate(cais_jax.Workload(256, 512, 8, 128, 1), 'cais')\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"
        "assert jax.device_count() == 3 and gc.isenabled()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workload": "gpt-5"}, "use one of mega-gpt-4b"),
        ({"system": "nccl"}, "use one of tp-nvls"),
        ({"phase": "serving"}, "use one of training, prefill, decode"),
        ({"gpus": 1}, "from 2 to 72"),
        ({"gpus": 10**6}, "from 2 to 72"),
        ({"tiles": 99}, "from 1 to 32"),
        ({"system": "t3", "tiles": 2}, "pass tiles=None"),
        ({"packet_bytes": 100}, "use one of 128, 256"),
        ({"packet_bytes": 128}, "needs a budget of .* not 100,000"),
        ({"hardware": Hardware(sm_flops=1e6)}, "the limit is 10"),
        ({"switch": Switch(line_bytes=65536)}, "use line_bytes=8192"),
    ],
)
def test_refusals_give_the_limit(options, message):
    with pytest.raises(ValueError, match=message):
        simulate(**{"workload": "llama-7b", "system": "cais", **options})


def test_the_types_offer_every_name():
    assert get_args(SystemName) == tuple(SYSTEMS)
    assert get_args(WorkloadName) == tuple(WORKLOADS)
    assert set(get_args(Phase)) == {*PHASES, "inference"}


def test_impossible_machines_and_models():
    with pytest.raises(ValueError, match=r"link_rate is 0; give a number from 1e\+06"):
        Hardware(link_rate=0)
    with pytest.raises(ValueError, match="use at most 3"):
        Hardware(sms=4)
    with pytest.raises(ValueError, match="batch is 0; give a whole number from 1"):
        dataclasses.replace(SMALL, batch=0)
    with pytest.raises(ValueError, match="use at most 1024 heads"):
        dataclasses.replace(SMALL, heads=2048)
