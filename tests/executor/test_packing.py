"""What jax 0.10 needs for overlap, run on CPU: packed permutes, and XLA's flags."""

import os

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import traffic
from charm_cli.runtime import startup
from jax import P

from charm_jax._base import compat, packing, xla_flags

pytestmark = pytest.mark.every_jax
RING, BACK = ([(i, (i + shift) % 4) for i in range(4)] for shift in (1, -1))


@pytest.fixture
def ungrouped(monkeypatch):
    """A GPU's program under jax 0.10, in which XLA combines only up to 256 bytes."""
    monkeypatch.setattr(compat, "GROUPS_OVERLAP", False)
    monkeypatch.setattr(compat, "mesh_is_on_cpu", lambda: False)
    monkeypatch.setattr(packing, "COMBINED_BYTES", 256)
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
    jax.devices()  # XLA reads the real flags as it starts.


def permuted(*routes):
    def send(*trees):
        return tuple(packing.start_permutes(trees, routes, "seq")(())[0])

    return jax.shard_map(send, mesh=cases.mesh(seq=4), in_specs=P("seq"), out_specs=P("seq"))


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32", "int32"), ("float16", "bool")], ids=str)
def test_every_bit_arrives_in_one_permute(ungrouped, dtypes):
    bits = np.random.default_rng(0).integers(0, 256, (4, 5, 3, 28), np.uint8)
    arrays = [bits > 99 if name == "bool" else bits.view(jnp.dtype(name)) for name in dtypes]
    send = permuted(RING, RING)
    assert len(traffic.sends(send, arrays[:1], arrays[1:])) == 1
    found = jax.tree.leaves(jax.jit(send)(arrays[:1], arrays[1:]))
    for arrived, x in zip(found, arrays, strict=True):
        assert (arrived.dtype, arrived.shape) == (x.dtype, x.shape)
        assert np.asarray(arrived).tobytes() == np.roll(x, 1, 0).tobytes()


def test_nothing_is_packed_where_it_would_not_help(ungrouped, monkeypatch):
    small, large = ([np.zeros((4, n), np.float32)] * 2 for n in (32, 33))
    assert len(traffic.sends(permuted(RING), small)) == 2
    assert len(traffic.sends(permuted(RING), large)) == 1
    assert len(traffic.sends(permuted(RING, BACK), large, large)) == 4
    monkeypatch.setenv("XLA_FLAGS", f"--{xla_flags.OVERLAP_LIMIT}=2")
    assert len(traffic.sends(permuted(RING), large)) == 2
    assert len(traffic.sends(permuted(RING, BACK), large, large)) == 2


def test_a_vmap_counts_towards_the_size_and_derivatives_pass(ungrouped):
    arrays = list(np.arange(2 * 3 * 4 * 32, dtype=np.float32).reshape(2, 3, 4, 32))
    send = jax.vmap(permuted(RING))
    assert len(traffic.sends(send, arrays)) == 1
    (found,), (tangents,) = jax.jit(lambda x: jax.jvp(send, (x,), (x[::-1],)))(arrays)
    np.testing.assert_array_equal(jax.jit(send)(arrays)[0], np.roll(arrays, 1, 2))
    np.testing.assert_array_equal(found, np.roll(arrays, 1, 2))
    np.testing.assert_array_equal(tangents[::-1], found)


@pytest.mark.parametrize(
    ("given", "hides", "limit"),
    [
        ("", True, 32),
        (f"--{xla_flags.LATENCY_HIDING}=false --{xla_flags.OVERLAP_LIMIT}=4", False, 4),
        ("flags.txt", False, 1),
    ],
)
def test_the_command_adds_the_flags_that_the_user_left_out(
    ungrouped, monkeypatch, given, hides, limit
):
    monkeypatch.setenv("XLA_FLAGS", given)
    with startup.started(startup.DeviceFlags("seq=1")):
        assert os.environ["XLA_FLAGS"].startswith(given)
        assert (xla_flags.asks_for_latency_hiding(), xla_flags.overlap_limit()) == (hides, limit)
