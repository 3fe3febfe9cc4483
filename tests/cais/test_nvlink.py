"""``mode="nvlink"``: its compiled kernels on several emulated H100s, and what it refuses."""

import contextlib
import functools
import json

import fake_gpus
import gpus
import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from charm_cli import main
from charm_cli.doctor import nvlink as doctor
from charm_models import GPT, ModelConfig, Trainer
from jax import P
from jax.sharding import Mesh

import cais_jax
from cais_jax import flax
from cais_jax.matmuls.nvlink import support
from charm_jax._base import compat
from charm_jax.reference import error

NVLINK = {"axis_name": "t", "mode": "nvlink"}


def mesh_of(**axes):
    devices = jax.devices()[: np.prod(list(axes.values()))]
    return Mesh(np.reshape(devices, list(axes.values())), tuple(axes))


def normal(*shapes, dtype=jnp.bfloat16):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


@pytest.fixture
def node(monkeypatch):
    """Opens emulated H100s with few multiprocessors, so that a thread block has several tiles."""

    @contextlib.contextmanager
    def emulate(multiprocessors=2, peers=True, **demands):
        import ptxrun

        if peers and not compat.KERNELS_REACH_PEERS:
            pytest.skip("it needs jax 0.11.2")
        monkeypatch.setattr(support, "multiprocessors", lambda mesh: multiprocessors)
        with fake_gpus.posing_as("H100"), ptxrun.on_cpu(**demands) as gpu:
            yield gpu

    return emulate


def with_gradients(function, mesh, in_specs, out_specs):
    mapped = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)

    @jax.jit
    def both(d_out, *arguments):
        out, pull_back = jax.vjp(mapped, *arguments)
        return out, *pull_back(d_out)

    return both


def expected(d_out, x, w):
    d_out, x, w = (each.astype(float) for each in (d_out, x, w))
    return x @ w, d_out @ w.T, x.reshape(-1, len(w)).T @ d_out.reshape(-1, w.shape[1])


def assert_same_and_right(gpu, run, arrays, seeds=2):
    found = [jax.device_get(run(*arrays)) for gpu.seed in range(seeds)]
    assert gpu.error is None
    gpus.assert_no_spills(gpu)
    for first, *others, right in zip(*found, expected(*arrays), strict=True):
        assert error(first, right) < 6e-3  # Two roundings to bfloat16.
        assert all(np.array_equal(first, other) for other in others)


@pytest.mark.ptxrun
@pytest.mark.parametrize(
    ("axes", "rows", "depth", "widths", "partial_dtype"),
    [
        ({"d": 1, "t": 2}, (2, 2 * 128), 328, (300, 20), None),
        ({"d": 1, "t": 4}, (3, 4 * 5), 70, (50,), "bfloat16"),
        pytest.param(
            {"d": 2, "t": 2}, (2, 260), 33, (170,), "bfloat16", marks=pytest.mark.every_jax
        ),
    ],
    ids=["2", "4", "2x2"],
)
def test_the_gather_and_as_its_gradient_the_scatter(node, axes, rows, depth, widths, partial_dtype):
    def layer(x, w):
        ws = jnp.split(w, np.cumsum(widths)[:-1], 1)
        how = {"gather_axis": 1, "partial_dtype": partial_dtype}
        return jnp.concatenate(cais_jax.all_gather_matmul(x, ws, **how, **NVLINK), 2)

    features = axes["t"] * sum(widths)
    arrays = normal((*rows, features), (*rows, depth), (depth, features))
    run = with_gradients(layer, mesh_of(**axes), (P("d", "t"), P(None, "t")), P("d", None, "t"))
    with node() as gpu:
        assert_same_and_right(gpu, run, arrays)
    assert len(gpu.kernels) == 2


@pytest.mark.ptxrun
def test_the_scatter_over_two_axes_with_a_float32_result(node):
    how = {"axis_name": ("a", "b"), "mode": "nvlink", "preferred_element_type": jnp.float32}
    layer = functools.partial(cais_jax.matmul_reduce_scatter, scatter_axis=0, **how)
    both = ("a", "b")
    run = with_gradients(layer, mesh_of(a=2, b=2), (P(None, None, both), P(both)), P(both))
    d_out, *arrays = normal((4 * 3, 2, 40), (4 * 3, 2, 4 * 70), (4 * 70, 40), dtype=jnp.float16)
    with node() as gpu:
        assert_same_and_right(gpu, run, [d_out.astype("f"), *arrays], seeds=1)


@pytest.mark.ptxrun
def test_the_all_reduce_under_vmap(node):
    layer = jax.vmap(functools.partial(cais_jax.matmul_all_reduce, **NVLINK), (0, None))
    run = with_gradients(layer, mesh_of(t=2), (P(None, None, "t"), P("t")), P())
    with node() as gpu:
        assert_same_and_right(gpu, run, normal((2, 7, 40), (2, 7, 2 * 70), (2 * 70, 40)), seeds=1)


@pytest.mark.ptxrun
@pytest.mark.every_jax
def test_on_one_device_it_is_a_plain_matmul(node):
    layer = functools.partial(cais_jax.all_gather_matmul, gather_axis=0, **NVLINK)
    run = with_gradients(layer, mesh_of(t=1), (P("t"), P(None, "t")), P(None, "t"))
    with node(peers=False) as gpu:
        assert_same_and_right(gpu, run, normal((130, 70), (130, 40), (40, 70)), seeds=1)


def forward(name, devices):
    specs = {
        "all_gather_matmul": ({"gather_axis": 0}, (P("t"), P(None, "t")), P(None, "t")),
        "matmul_reduce_scatter": ({"scatter_axis": 0}, (P(None, "t"), P("t")), P("t")),
    }
    how, in_specs, out_specs = specs[name]
    layer = functools.partial(getattr(cais_jax, name), **how, **NVLINK)
    mapped = jax.shard_map(layer, mesh=mesh_of(t=devices), in_specs=in_specs, out_specs=out_specs)
    return jax.jit(mapped), normal((128 * devices, 64 * devices), (64 * devices, 64 * devices))


@pytest.mark.ptxrun
@pytest.mark.parametrize(
    ("name", "wait"),
    [
        ("all_gather_matmul", "await_stores"),
        ("all_gather_matmul", "await_own_blocks"),
        ("all_gather_matmul", "await_peers"),
        ("matmul_reduce_scatter", "await_stores"),
        ("matmul_reduce_scatter", "await_peers"),
    ],
)
def test_each_dropped_wait_is_caught_with_every_seed(node, monkeypatch, name, wait):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from cais_jax.matmuls.nvlink import peers

    weaker = functools.partial(plgpu.wait_smem_to_gmem, 0, wait_read_only=True)
    monkeypatch.setattr(peers, wait, weaker if wait == "await_stores" else lambda *_: None)
    run, arrays = forward(name, 2)
    with node() as gpu:
        for gpu.seed in range(3):
            jax.block_until_ready(run(*arrays))
            fault, gpu.error = gpu.error, None
            assert getattr(fault, "kind", fault) == "race"


@pytest.mark.ptxrun
@pytest.mark.parametrize("name", ["all_gather_matmul", "matmul_reduce_scatter"])
def test_nothing_deadlocks_beside_a_collective_that_holds_multiprocessors(node, name):
    """Two devices have begun a collective, whose last part needs a multiprocessor of the third."""
    run, (x, w) = forward(name, 3)
    with node(3, resident_blocks=3, nccl_blocks=1) as gpu:
        for gpu.seed in range(2):
            assert error(run(x, w), x.astype(float) @ w.astype(float)) < 6e-3


@pytest.mark.ptxrun
def test_a_gpt_follows_the_loss_of_barrier(node):
    config = ModelConfig(layers=1, width=64, hidden=128, heads=2, kv_heads=2, head_dim=32)
    tokens = np.random.default_rng(0).integers(0, 20, (1, 48))

    def losses(mode):
        mesh = Mesh(jax.devices()[:2], ("tensor",))
        model = GPT(config, mesh=mesh, dtype="bfloat16", tensor_mode=mode, implementation="xla")
        trainer = Trainer(model, optax.adam(1e-2))
        return [float(trainer.step(tokens)["loss"]) for _ in range(4)]

    plain = losses("barrier")
    with node() as gpu:
        found = losses("nvlink")
    assert gpu.launches >= 4 * 2 * 8  # Steps, devices, and a layer's matmuls in both passes.
    assert found[-1] < found[0] - 1
    np.testing.assert_allclose(found, plain, atol=1e-2)


@pytest.mark.ptxrun
def test_doctor_checks_it_and_bench_races_it(node, monkeypatch, capsys):
    small = functools.partial(doctor.accuracy, shard=16, width=64, units=40)
    monkeypatch.setattr(doctor, "accuracy", small)
    sizes = "--tokens 32 --width 64 --hidden 128 --dtype bfloat16 --warmup 0 --iterations 1"
    with node():
        assert main.run(["doctor", "--only", "nvlink", "--mesh", "seq=2"]) == 0
        assert "ok, error" in capsys.readouterr().out
        assert main.run(f"bench matmul {sizes} --mesh tensor=1 --json".split()) == 0
    assert [row["contender"] for row in json.loads(capsys.readouterr().out)["rows"]].count(
        "nvlink"
    ) == 6


def trace(mesh, dtype=jnp.bfloat16, manual=None, **options):
    layer = functools.partial(cais_jax.all_gather_matmul, gather_axis=0, **NVLINK, **options)
    specs = {"in_specs": (P("t"), P(None, "t")), "out_specs": P(None, "t")}
    x = jax.ShapeDtypeStruct((64, 64), dtype)
    jax.clear_caches()
    with jax.set_mesh(mesh):
        jax.eval_shape(jax.shard_map(layer, **specs, axis_names=manual or {*mesh.shape}), x, x)


@pytest.mark.parametrize(
    ("card", "axes", "options", "message"),
    [
        ("A100", {"t": 2}, {}, "needs Hopper GPUs, not NVIDIA A100"),
        ("B200", {"t": 2}, {}, "needs Hopper GPUs, not NVIDIA B200"),
        ("H100", {"d": 8, "t": 2}, {}, "within one node, and these 16 GPUs"),
        ("H100", {"d": 2, "t": 2}, {"manual": {"t"}}, r"\['d'\] are left out"),
        ("H100", {"t": 2}, {"dtype": jnp.float32}, "all bfloat16 or all float16, not float32"),
        ("H100", {"t": 2}, {"partial_dtype": jnp.float8_e4m3fn}, "not float8_e4m3fn"),
        ("H100", {"t": 2}, {"precision": "BF16_BF16_BF16"}, "not by BF16_BF16_BF16"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(monkeypatch, card, axes, options, message):
    monkeypatch.setattr(support, "multiprocessors", lambda mesh: 132)
    monkeypatch.setattr(compat, "KERNELS_REACH_PEERS", True)
    with fake_gpus.posing_as(card), pytest.raises(ValueError, match=message):
        trace(mesh_of(**axes), **options)


def test_other_set_ups_are_refused_by_name(monkeypatch):
    with pytest.raises(ValueError, match=r"can't serve: it needs Hopper GPUs, not cpu; use mode="):
        trace(mesh_of(t=2))
    monkeypatch.setattr(support, "multiprocessors", lambda mesh: 132)
    monkeypatch.setattr(compat, "KERNELS_REACH_PEERS", True)
    with fake_gpus.posing_as("H100"):
        with pytest.raises(ValueError, match=r"order of their ids, not \[1, 0\]"):
            trace(Mesh(jax.devices()[1::-1], ("t",)))
        monkeypatch.setattr(jax, "process_count", lambda: 2)
        with pytest.raises(ValueError, match="needs one process, not 2"):
            trace(mesh_of(t=2))
        monkeypatch.setattr(compat, "KERNELS_REACH_PEERS", False)
        with pytest.raises(ValueError, match=r"needs jax 0\.11\.2"):
            trace(mesh_of(t=2))


@pytest.mark.h100
@pytest.mark.skipif(not compat.KERNELS_REACH_PEERS, reason="it needs jax 0.11.2")
def test_flax_hooks_on_global_arrays_lower_to_the_kernels():
    mesh, contracted = h100.mesh(1, 4, {"tensor": 4}), (((2,), (0,)), ((), ()))
    column, row = (hook(mode="nvlink") for hook in (flax.column_parallel, flax.row_parallel))

    def mlp(x, w):
        return row(column(x, w, contracted), w, contracted)

    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((2, 512, 256), (256, 256)))
    with jax.set_mesh(mesh):
        text = jax.jit(mlp).lower(x, w).as_text()
    assert text.count("@mosaic_gpu") == 2 and "stablehlo.all_gather" not in text


@pytest.mark.h100
def test_it_reads_the_nodes_and_multiprocessors_of_real_devices(monkeypatch):
    monkeypatch.setattr(compat, "KERNELS_REACH_PEERS", True)
    assert support.multiprocessors(h100.mesh(1, 8)) == 132
    assert support.mesh_refusal(h100.mesh(1, 8), 8) is None
    assert "within one node" in support.mesh_refusal(h100.mesh(2, 2), 2)
