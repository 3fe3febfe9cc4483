"""Calibrates ptxrun's several devices: on JAX's own kernels, called unchanged, and on a small
exchange with planted faults."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from charm_jax._base.compat import JAX_VERSION
from charm_jax.reference import error

pytestmark = [
    pytest.mark.ptxrun,
    pytest.mark.skipif(JAX_VERSION < (0, 12, 1), reason="it needs jax 0.12.1"),
]
X = np.random.default_rng(0).normal(size=(4 * 64, 256)).astype(jnp.bfloat16)


def on_devices(function, count):
    mesh = jax.sharding.Mesh(jax.devices()[:count], ("t",))
    specs = {"in_specs": P("t"), "out_specs": P("t"), "check_vma": False}
    return jax.jit(jax.shard_map(function, mesh=mesh, **specs))


@pytest.mark.parametrize("name", ["reduce_scatter", "all_gather"])
def test_jaxs_own_collectives(gpu, name):
    from jax.experimental.pallas.ops.gpu import all_gather_mgpu, reduce_scatter_mgpu

    theirs = getattr(all_gather_mgpu if name == "all_gather" else reduce_scatter_mgpu, name)
    found = on_devices(functools.partial(theirs, axis_name=("t",), num_blocks=2, tile_size=1024), 4)
    x = X.astype(float)
    right = np.tile(x, (4, 1)) if name == "all_gather" else x.reshape(4, 64, -1).sum(0)
    assert error(found(X), right) < 4e-3


def swap(x, fault):
    """Each of two devices stores its array into the other's result."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def body(x, out, buffer):
        landed, other = pl.get_global(plgpu.SemaphoreType.REGULAR), {"t": 1 - lax.axis_index("t")}
        buffer[...] = x[...]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, plgpu.remote_ref(out, other))
        plgpu.wait_smem_to_gmem(0, wait_read_only=fault == "awaits only its reads")
        pl.semaphore_signal(landed, device_id=other)
        if fault != "awaits no peer":
            pl.semaphore_wait(landed, 1 + (fault == "awaits one too many"), decrement=False)

    how = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    like, scratch = jax.ShapeDtypeStruct(x.shape, x.dtype), [plgpu.SMEM(x.shape, x.dtype)]
    return plgpu.kernel(body, out_type=like, scratch_types=scratch, compiler_params=how)(x)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (None, None),
        ("awaits only its reads", "race"),
        ("awaits no peer", "race"),
        ("awaits one too many", "deadlock"),
    ],
)
def test_a_planted_fault_is_caught_with_every_seed(gpu, fault, kind):
    run = on_devices(functools.partial(swap, fault=fault), 2)
    for gpu.seed in range(3):
        found = np.asarray(run(X[:16]))
        caught, gpu.error = gpu.error, None
        assert getattr(caught, "kind", caught) == kind
        assert fault or np.array_equal(found, np.roll(X[:16], 8, 0))
