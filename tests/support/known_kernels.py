"""Kernels whose results are known, to test ptxrun by: JAX's own, which run on real GPUs, and
small ones in which a fault can be planted."""

import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import gpu_kernel, gpu_store

SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
Case = tuple[Callable[..., Any], list[Any], Any]  # a function, its arguments, and what it gives


def normal(*shapes: tuple[int, ...], dtype: Any = np.float16) -> list[Any]:
    random = np.random.default_rng(0)
    return [(0.4 * random.standard_normal(shape)).astype(dtype) for shape in shapes]


def example(name: str) -> Any:
    """One of JAX's kernels, without the test utilities and the device that it asks for."""
    with mock.patch.object(jax._src, "test_util", None, create=True):
        module: Any = importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}")
    module.cuda_versions = mock.Mock(cuda_runtime_get_version=lambda: 13000)
    module.get_num_sms = lambda: 2
    return module


def jax_matmul(tile_k: int, dtype: Any) -> Case:
    """``tile_k`` sets the swizzle."""
    module = example("hopper_matmul_mgpu")
    a, b, c = normal((128, 192), (192, 384), (128, 384), dtype=dtype)
    config = module.TuningConfig(128, 64, tile_k, 2)
    expected = a.astype(float) @ b.astype(float) + c.astype(float)
    return functools.partial(module.matmul, config=config), [a, b, c], expected


def jax_attention(size: int, causal: bool = False, gradients: bool = False) -> Case:
    module, arrays = example("attention_mgpu"), normal(*[(1, 256, 1, size)] * 4)
    config = module.TuningConfig(64, 64, 2, True, causal, 2, 64, 64, 64, 64)

    def run(attend: Callable[..., Any], *arrays: Any) -> Any:
        if not gradients:
            return attend(*arrays[:3])
        out, pull_back = jax.vjp(attend, *arrays[:3])
        return out, *pull_back(arrays[3])

    plain = functools.partial(jax.nn.dot_product_attention, scale=1.0, is_causal=causal)
    expected = run(plain, *(x.astype(np.float32) for x in arrays))
    return functools.partial(run, lambda *x: module.attention(*x, config)), arrays, expected


def jax_ragged_dot() -> Case:
    """Its left operand is transposed in shared memory. With more stages than one it races: it
    counts on an implicit wait for the last wgmma, which is not in its PTX."""
    module, (a, b) = example("transposed_ragged_dot_mgpu"), normal((256, 64), (256, 128))
    blocks = dict.fromkeys(("block_m", "block_n", "block_k"), 64)

    def run(a: Any, b: Any, sizes: Any) -> Any:
        with mock.patch.object(jax, "devices", lambda: [mock.Mock(core_count=3)]):
            return module.transposed_ragged_dot(
                a, b, group_sizes=sizes, max_concurrent_steps=1, grid_block_n=1, **blocks
            )

    expected = np.stack([a[x].T.astype(float) @ b[x] for x in (slice(70), slice(70, None))])
    return run, [a, b, np.array([70, 186], np.int32)], expected


def pipeline(fault: str = "") -> Case:
    """Two thread blocks each add half of ``a @ b`` to ``c`` in place, by TMA."""

    def compute(out: Any, a: Any, b: Any, sums: Any, loaded: Any, freed: Any) -> None:
        plgpu.set_max_registers(248 if fault == "too many registers" else 232, action="increase")
        group = lax.axis_index("group")

        def products(total: Any) -> Any:
            for step in range(4):
                if (fault, step) != ("no wait for a load", 2):
                    plgpu.barrier_wait(loaded.at[step % 2])
                plgpu.wgmma(total, a.at[step % 2, pl.ds(64 * group, 64)], b.at[step % 2])
                if fault != "slot released early" and (fault, step) != ("sums read early", 3):
                    plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(freed.at[step % 2])
            return plgpu.wgmma_accumulator_load(total, wait_n=int(fault == "sums read early"))

        value = pl.run_scoped(products, plgpu.ACC((64, 64), jnp.float32))
        if fault == "global store out of bounds":
            gpu_store(out.at[pl.ds(96 + 64 * group, 64)], value)
        own = sums.at[group + (fault == "shared store out of bounds")]
        gpu_store(own, value)
        if fault == "no proxy fence":
            plgpu.wait_smem_to_gmem(0)  # for its barrier
        else:
            plgpu.commit_smem()
        reduction: Any = None if fault == "thread blocks collide" else "add"
        plgpu.copy_smem_to_gmem(own, out.at[pl.ds(64 * group, 64)], reduction_op=reduction)
        if fault != "no wait for a store":
            plgpu.wait_smem_to_gmem(0)

    def load(left: Any, right: Any, a: Any, b: Any, _: Any, loaded: Any, freed: Any) -> None:
        plgpu.set_max_registers(40, action="decrease")
        for step in range(4):
            if step >= 2 and fault != "no wait for a free slot":
                plgpu.barrier_wait(freed.at[step % 2])
            part = pl.ds(256 * lax.axis_index("half") + 64 * step, 64)
            plgpu.copy_gmem_to_smem(left.at[:, part], a.at[step % 2], loaded.at[step % 2])
            plgpu.copy_gmem_to_smem(right.at[part], b.at[step % 2], loaded.at[step % 2])

    def run(a: Any, b: Any, c: Any) -> Any:
        arrivals = {"too few arrivals": 1, "too many arrivals": 3}.get(fault, 2)
        scratch: list[Any] = [
            plgpu.SMEM((2, 128, 64), a.dtype, transforms=SWIZZLED),
            plgpu.SMEM((2, 64, 64), b.dtype, transforms=SWIZZLED),
            plgpu.SMEM((2, 64, 64), jnp.float32),
            plgpu.Barrier(num_arrivals=2, num_barriers=2),
            plgpu.Barrier(num_arrivals=arrivals, num_barriers=2),
        ]

        def body(a: Any, b: Any, _: Any, out: Any) -> None:
            def scoped(*refs: Any) -> None:
                branches = (lambda: compute(out, *refs)), (lambda: load(a, b, *refs))
                lax.cond(lax.axis_index("group") < 2, *branches)

            pl.run_scoped(scoped, *scratch, collective_axes="group")

        mesh = plgpu.Mesh(grid=(2,), grid_names=("half",), num_threads=3, thread_name="group")
        lane = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
        results = [jax.ShapeDtypeStruct(c.shape, c.dtype)]
        return gpu_kernel(body, mesh, [a, b, c], results, {2: 0}, False, compiler_params=lane)[0]

    (a, b), [c] = normal((128, 512), (512, 64)), normal((128, 64), dtype=np.float32)
    return run, [a, b, c], a.astype(float) @ b.astype(float) + c


def ampere(fault: str = "") -> Case:
    """``a @ b + a @ b.T``, in the layouts that JAX itself chooses for ``mma``."""

    def body(left: Any, right: Any, out: Any, a: Any, b: Any) -> None:
        for source, buffer in ((left, a), (right, b)):
            plgpu.copy_gmem_to_smem(source, buffer, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        plgpu.wait_gmem_to_smem(int(fault == "no wait for cp.async"))
        total = plgpu.layout_cast(jnp.zeros(out.shape), plgpu.Layout.MMA_ACC(a.dtype))
        for ref in (b, b.transpose((1, 0))):
            x = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(a.dtype))
            total = plgpu.mma(total, x, plgpu.load(ref, layout=plgpu.Layout.MMA_RHS(a.dtype)))
        gpu_store(out, total)

    run = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((64, 64), jnp.float32),
        scratch_types=[plgpu.SMEM((64, 64), jnp.float16, transforms=SWIZZLED)] * 2,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    a, b = normal((64, 64), (64, 64))
    return run, [a, b], a.astype(float) @ (b.astype(float) + b.T)


def arithmetic() -> Case:
    """Scalar instructions, against XLA's CPU code for the same expressions."""

    def mixture(x: Any, i: Any, j: Any) -> list[Any]:
        u, v, half = i.astype(jnp.uint32), j.astype(jnp.uint32), x.astype(jnp.float16)
        whole = [i // (j | 1), i % 7, i >> (j & 31), u // 11, (u << 7) | (v >> 25), (u >> 5) & 63]
        whole += [abs(i) * j, jnp.minimum(u, v), ~i ^ j, i.astype(jnp.int8), i.astype(jnp.uint16)]
        whole += [(u << 24) | (u >> 24) | (u << 8 & 0xFF0000) | (u >> 8 & 0xFF00)]  # prmt
        whole += [(x * 1000).astype(jnp.int32), jnp.where((x < 0) ^ (u > v), i, -j)]
        real = [jnp.exp(x), jnp.tanh(x), jnp.log(abs(x)), lax.rsqrt(abs(x) + 1), x / (2 + x * x)]
        real += [half * half + half, jnp.maximum(x.astype(jnp.bfloat16), 0), jnp.round(x * 9)]
        return [(y.astype(jnp.int32) % 251).astype(jnp.float32) for y in whole] + real

    def body(*refs: Any) -> None:
        for out, value in zip(refs[3:], mixture(*(ref[...] for ref in refs[:3])), strict=True):
            out[...] = value

    random = np.random.default_rng(0)
    arguments = [
        *normal((256,), dtype=np.float32),
        *random.integers(-(2**31), 2**31, (2, 256), "i4"),
    ]
    expected = mixture(*map(jnp.asarray, arguments))
    lane = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)
    return plgpu.kernel(body, out_type=expected, compiler_params=lane), arguments, expected


def elementwise(function: Callable[[Any], Any], x: Any) -> Any:
    """``function(x)`` on the GPU's approximate instructions."""

    def body(source: Any, out: Any) -> None:
        out[...] = function(source[...])

    lane = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)
    kernel = plgpu.kernel(
        body, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype), compiler_params=lane
    )
    return jax.jit(kernel)(x)
