"""The benchmarks' checks and reports. Nothing here depends on how long anything takes."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import cases
import h100
import jax
import pytest
from charm_cli._base import flags
from charm_cli.baselines import kernels, linear_case
from charm_cli.bench import attention, kernel, matmul, peaks, tune
from charm_cli.runtime import devices, timing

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


def test_packed_documents_are_checked_and_only_their_pairs_count(report):
    flags = "--length 1040 --causal --layout snake --schedule auto --document-lengths 1000,40"
    forward, _ = report(f"{ATTENTION} {flags}")["rows"]
    assert 0 < forward["error"] < 1e-5
    pairs = (1000 * 1001 + 40 * 41) // 2
    assert 1e9 * forward["TFLOP/s"] * forward["ms"] == pytest.approx(pairs * 2 * 4 * 4)


@pytest.mark.parametrize(
    "sizes",
    ["--length 16 --mesh seq=1", "--length 1600"],
    ids=["checked whole", "checked on a sample"],
)
def test_a_wrong_gradient_is_never_timed(command, monkeypatch, sizes):
    def wrong(query, key, value, **options):
        key = 1.001 * key - jax.lax.stop_gradient(0.001 * key)
        return charm_jax.dot_product_attention(query, key, value, **options)

    monkeypatch.setattr(attention, "dot_product_attention", wrong)
    status, out, errors = command(f"{ATTENTION} {sizes} --schedule ring")
    assert (status, out) == (1, "")
    assert "ring is off the float64 reference by 0.001" in errors


def test_kernel(report):
    flags = "--length 32 --heads 2 --head-dim 8 --causal --contenders jax.nn,xla --shards 2"
    rows = report(f"bench kernel {ONCE} {flags}")["rows"]
    assert [row["contender"] for row in rows] == ["jax.nn", "xla"] * 2 + ["one call", "2 tiles"] * 2


def test_decoding_is_set_against_a_copy(report):
    sizes = "--batch 3 --length 200 --heads 4 --kv-heads 2 --head-dim 8"
    _, ours, copy = rows = report(f"bench kernel {ONCE} --decode {sizes}")["rows"]
    assert names(rows) == [("decode", "jax.nn"), ("decode", "xla"), ("memory", "copy")]
    assert ours["GB/s"] * ours["ms"] * 1e6 == pytest.approx(2 * 3 * 200 * 2 * 8 * 4)
    assert ours["share_of_copy"] == ours["GB/s"] / copy["GB/s"]


@pytest.mark.parametrize(
    ("broken", "fault", "lengths", "status", "said"),
    [
        ("jax.nn", lambda *x, **_: 1 / 0, [8, 16], 0, "ZeroDivisionError"),
        ("xla", lambda *x, **_: 1 / 0, [8], 1, "ZeroDivisionError"),
        ("jax.nn", lambda q, k, v, **_: q + k + v, [8], 1, "off the float64 reference"),
    ],
)
def test_the_others_go_on_when_a_contender_fails(
    command, monkeypatch, broken, fault, lengths, status, said
):
    real = kernels.implementation
    monkeypatch.setattr(
        kernels, "implementation", lambda n, mesh: fault if n == broken else real(n, mesh)
    )
    sizes = f"--length {','.join(map(str, lengths))} --heads 1 --head-dim 4 --contenders jax.nn,xla"
    found, out, _ = command(f"bench kernel {ONCE} {sizes} --json")
    rows, notes = map(json.loads(out).get, ("rows", "notes"))
    assert found == status and broken not in {row["contender"] for row in rows}
    assert len(rows) == 2 * len(notes) == 2 * len(lengths)
    assert all(note.startswith(f"{broken} FAILED") and said in note for note in notes)


def test_a_gpu_gets_causal_grouped_and_decoding_unless_shapes_are_given(monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda mesh: False)
    mesh = cases.mesh(data=1, seq=1, tensor=1)
    *both, decoding = kernel._problems(flags.ShapeFlags(), mesh, None, False)
    assert [race.shape[1:7] for race in both] == [
        (length, *heads, 128, "bfloat16", True)
        for heads in ((16, 16), (32, 8))
        for length in (4096, 8192, 16384)
    ]
    assert decoding.decoding and decoding.shape[:5] == (16, 32768, 32, 8, 128)
    (given,) = kernel._problems(flags.ShapeFlags(length="512"), mesh, None, False)
    assert given.shape == flags.Shape(2, 512, 16, 16, 128, "bfloat16")


def test_on_an_accelerator_all_make_as_many_calls_as_the_fastest_needs(monkeypatch):
    clock, made = [0.0], []

    def contender(name, seconds):
        def run():
            clock[0] += seconds
            made.append(name)

        return timing.Contender(name, "", run)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    fast, slow = contender("a", 2**-8), contender("b", 2**-6)
    assert timing.time_interleaved([fast, slow], warmup=0, iterations=2) == 3
    assert "".join(made).endswith("aaabbb" * 2) and (fast.median, slow.median) == (2**-8, 2**-6)


def test_the_timed_forward_pass_copies_no_input():
    x = [jax.numpy.ones((1, 8, 1, 4)) * n for n in range(3)]
    forward, *_ = timing.passes("", charm_jax.dot_product_attention, x, x[0])
    out, log_sum_exp_parts = (1, 8, 1, 4), [(1, 1, 8)] * 2
    assert [y.shape for y in forward.run()] == [out, *log_sum_exp_parts]


def test_matmul(report):
    rows = report(f"bench matmul {ONCE} --mesh tensor=2 --tokens 8 --width 4 --hidden 8")["rows"]
    racing = ("xla", "barrier", "overlap", "auto")
    assert names(rows) == [(p, name) for p in ("forward", "backward") for name in racing] * 3


@pytest.mark.h100
@pytest.mark.parametrize("name", ["all_gather_matmul", "matmul_reduce_scatter"])
def test_xlas_own_decomposition_is_what_the_matmuls_race(name):
    mesh = h100.mesh(1, 8, {"data": 1, "seq": 1, "tensor": 8})
    operands = [
        jax.ShapeDtypeStruct((2048, 2048), "bfloat16", sharding=jax.NamedSharding(mesh, spec))
        for spec in matmul.OPERATORS[name][1:3]
    ]
    lowered = jax.jit(matmul.partitioned(mesh, name)).lower(*operands)
    assert " collective-permute" not in lowered.compile().as_text()
    assert " collective-permute" in lowered.compile(matmul.WINDOWED_OPTIONS).as_text()


@pytest.mark.slow
def test_train(report):
    flags = "--mesh seq=2,tensor=2 --batch 2 --length 32 --schedule charm --peak-tflops 0.5"
    rows = report(f"bench train {ONCE} {flags}")["rows"]
    assert names(rows) == [("step", f"charm, {mode}") for mode in ("barrier", "overlap", "auto")]
    assert all(row["MFU_%"] == pytest.approx(100 * row["TFLOP/s"] / (4 * 0.5)) for row in rows)


def test_a_gpus_peak_is_found_by_its_whole_name():
    kinds = "H100 80GB HBM3", "H100 PCIe", "H20", "GH200 480GB", "A100-SXM4-80GB", "RTX A1000"
    found = [peaks.peak_tflops(f"NVIDIA {kind}", "bfloat16") for kind in kinds]
    assert found == [989, 756, 148, 989, 312, None]
    assert peaks.peak_tflops("NVIDIA H100 80GB HBM3", "float32") is None


def test_contenders_take_turns_and_warm_up_is_not_counted():
    calls = []
    contenders = [timing.Contender(name, "", lambda n=name: calls.append(n)) for name in "ab"]
    timing.time_interleaved(contenders, warmup=1, iterations=2)
    assert "".join(calls) == "ababab" and len(contenders[0].seconds) == 2


def test_tuning_combines_each_kernels_fastest_blocks():
    def seconds(kernel, options):
        return {} if kernel == "key_gradient" else {o: -i for i, o in enumerate(options)}

    options = tuning.candidates(128)
    last = {name: getattr(options[name][-1], name) for name in options if name != "key_gradient"}
    expected = dataclasses.replace(tuning.default(128), **last)
    assert tune.fastest(128, "hopper", seconds) == expected != tuning.default(128)


LINEAR = f"bench linear {ONCE} --length 80 --heads 2 --kv-heads 1 --head-dim 8"


def test_linear_attention_is_checked_and_then_timed(command, report, monkeypatch):
    found = report(f"{LINEAR} --mesh seq=2 --layout zigzag")
    assert names(found["rows"]) == [("forward", "xla"), ("backward", "xla")]
    assert 0 < found["rows"][0]["error"] < 1e-5
    status, _, errors = command(f"{LINEAR} --contenders pallas")
    assert status == 2 and "needs a Hopper GPU" in errors

    def forgetful(query, key, value, log_decay, beta, **options):
        return charm_jax.linear_attention(query, key, value, 1.1 * log_decay, beta, **options)

    monkeypatch.setattr(linear_case, "linear_attention", forgetful)
    status, _, errors = command(f"{LINEAR} --mesh seq=1 --contenders xla")
    assert status == 1 and "off the float64 reference" in errors


@pytest.mark.slow
@pytest.mark.pytorch
def test_linear_attention_beside_pytorchs(report):
    rows = report(f"{LINEAR} --mesh seq=1")["rows"]
    assert names(rows[:2]) == [("forward", "torch"), ("forward", "xla")]
    assert all(0 < row["error"] < 1e-5 for row in rows)
