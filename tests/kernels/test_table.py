"""Which kernel and which rates each GPU gets."""

from types import SimpleNamespace

import fake_gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from charm_jax import PerformanceWarning, Topology, dot_product_attention
from charm_jax._base.compat import JAX_VERSION
from charm_jax.cluster import chips
from charm_jax.kernels import table
from charm_jax.kernels.interface import KernelConfig
from charm_jax.kernels.pallas.kernel import DecodingKernel
from charm_jax.sharding import meshes

X = jax.ShapeDtypeStruct((1, 128, 2, 64), jnp.bfloat16)


def chosen(card, implementation=None):
    return table.choose(
        implementation, fake_gpus.chip(card), table.sample_tile(), KernelConfig(1.0)
    )


@pytest.mark.parametrize("card", ["H100", "H200", "GH200", "H800", "Graphics"])
def test_every_hopper_gets_the_hopper_kernel_whatever_its_name(card):
    choice = chosen(card)
    assert (choice.entry.name, choice.entry.family, choice.warning) == (
        "pallas",
        table.HOPPER,
        None,
    )


@pytest.mark.parametrize("card", ["A100", "4080", "5090"])
def test_ampere_ada_and_rtx_50_get_the_mma_kernel_where_jax_has_it(card):
    if JAX_VERSION >= (0, 12, 1):
        assert chosen(card).entry.kernel.architecture == "ampere"
    else:
        assert chosen(card).entry is table.XLA and "upgrade jax" in chosen(card).warning
        assert "needs jax 0.12.1" in table.refusal("pallas", fake_gpus.chip(card))


@pytest.mark.parametrize("name", [None, "pallas_deterministic"])
def test_a_b200_gets_tcgen05_and_decodes_by_mma_where_jax_has_it(name):
    def architecture(**sizes):
        choice = table.choose(
            name, fake_gpus.chip("B200"), table.sample_tile(**sizes), KernelConfig(1.0)
        )
        assert choice.warning is None and choice.entry.kernel.deterministic == bool(name)
        return choice.entry.kernel.architecture

    assert {architecture(head_size=size) for size in (40, 128, 256, 576)} == {"blackwell"}
    assert architecture(queries=1) == ("ampere" if JAX_VERSION >= (0, 12, 1) else "blackwell")


@pytest.mark.parametrize("card", ["H100", "B200", "A100"])
def test_wide_heads_decode_on_hopper_and_blackwell(card):
    tile = table.sample_tile(head_size=512, queries=1)
    choice = table.choose(None, fake_gpus.chip(card), tile, KernelConfig(1.0))
    assert isinstance(choice.entry.kernel, DecodingKernel) == (card != "A100")
    assert bool(choice.warning) == (card == "A100")


@pytest.mark.parametrize("card", ["Quadro", "T4", "V100", "MI300X"])
@pytest.mark.parametrize("name", ["pallas", "pallas_deterministic"])
def test_other_gpus_get_xla_and_refuse_pallas_even_under_jit(card, name):
    assert chosen(card).entry is table.XLA and card in chosen(card).warning
    with fake_gpus.posing_as(card), pytest.raises(ValueError, match=f"Blackwell GPU, not .*{card}"):
        jax.eval_shape(lambda x: dot_product_attention(x, x, x, implementation=name), X)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--xla_gpu_deterministic_ops=true", "pallas_deterministic"),
        ("--xla_dump_to=x --xla_gpu_exclude_nondeterministic_ops", "pallas_deterministic"),
        ("--xla_gpu_deterministic_ops=true --xla_gpu_deterministic_ops=false", "pallas"),
    ],
)
def test_xlas_flags_for_determinism_are_honoured(monkeypatch, flags, name):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert chosen("H100").entry.name == name
    assert chosen("H100", "pallas").entry.name == "pallas"
    assert chosen("H100", "pallas_deterministic").entry.same_bits


@pytest.fixture
def gpu_host(monkeypatch):
    """JAX's default backend has one GPU, which states its memory only through its allocator."""
    card, real = fake_gpus.device("A100", memory=0), jax.local_devices
    card.memory_stats = lambda: {"bytes_limit": 0.75 * 40 * 2**30}
    monkeypatch.setattr(chips, "_seen", {})
    monkeypatch.setattr(
        jax, "local_devices", lambda backend=None: real() if backend == "cpu" else [card]
    )
    return card


def test_under_jit_the_capability_is_that_of_a_device_of_the_same_kind(gpu_host):
    def abstract(kind):
        return chips.describe(SimpleNamespace(platform="gpu", device_kind=kind))

    assert abstract(gpu_host.device_kind) == chips.Chip(
        "cuda", gpu_host.device_kind, (8, 0), 40 * 2**30
    )
    unseen = table.choose(None, abstract("NVIDIA H200"), table.sample_tile(), KernelConfig(1.0))
    assert unseen.entry is table.XLA and "pass mesh=" in unseen.warning
    chips.describe(fake_gpus.device("H200"))
    assert abstract("NVIDIA H200").capability == (9, 0)


def test_a_call_placed_on_the_cpu_of_a_gpu_host_is_a_cpu_call(gpu_host):
    cpu, x = jax.devices("cpu")[0], jnp.ones(X.shape, X.dtype)
    assert meshes.chip_of(None, [x]).platform == "cuda"
    for default in (cpu, "cpu"):
        with jax.default_device(default):
            assert meshes.chip_of(None, [x]).platform == "cpu"
    with jax.default_device(cpu):
        np.testing.assert_array_equal(jax.jit(dot_product_attention)(x, x, x), x)

    def loss(x):
        assert meshes.chip_of(None, [x]).platform == "cpu"
        return x.sum()

    loss(jax.device_put(x, cpu))
    jax.grad(loss)(jax.device_put(x, cpu))


@pytest.mark.parametrize("card", ["4080", "T4", "MI300X"])
def test_an_unknown_gpu_is_planned_with_its_own_memory_and_slow_links(card):
    mesh = jax.make_mesh((4,), ("seq",))
    with fake_gpus.posing_as(card), pytest.warns(PerformanceWarning, match="--save-topology"):
        found = Topology.from_mesh(mesh)
    assert found.memory_limit == 4e9 and found.inside_rate < Topology.preset("l20").inside_rate


@pytest.mark.filterwarnings("ignore::charm_jax.PerformanceWarning")
def test_only_gpus_with_nvlink_are_planned_with_it():
    def planned(kind):
        return Topology.from_nodes([0] * 8, kind, 144 * 10**9)

    assert planned("NVIDIA H100 80GB HBM3") == Topology.preset("h100")
    found = {"H200": "h200", "GH200 480GB": "h200", "A100-SXM4-40GB": "a100", "B200": "b200"}
    for kind, name in (found | {"B300 SXM6 AC": "b200", "GB200": "gb200"}).items():
        assert planned(f"NVIDIA {kind}") == Topology.preset(name, group_size=8, memory_limit=36e9)
    cards = "H100 PCIe", "H100 NVL", "H200 NVL", "A100-PCIE-40GB", "A100 80GB PCIe", "RTX A1000"
    for kind in (*(f"NVIDIA {card}" for card in cards), "NVIDIA H100 80GB HBM3 MIG 1g.10gb"):
        assert planned(kind).inside_rate == 12e9
