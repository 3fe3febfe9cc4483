"""Kernels on tcgen05 whose results are known, to test ptxrun by: JAX's matmul, which runs on
real GPUs, and a small one in which a fault can be planted."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from known_kernels import SWIZZLED, Case, example, normal

from charm_jax._base.compat.mosaic import gpu_load, gpu_store


def jax_matmul(tile_n: int, tile_k: int, dtype: Any) -> Case:
    """``tile_k`` sets the swizzle. Thread blocks take over each other's tiles."""
    module = example("blackwell_matmul_mgpu")
    a, b = normal((256, 192), (192, 2 * tile_n), dtype=dtype)
    config = module.TuningConfig(128, tile_n, tile_k, 2, collective=False)
    return functools.partial(module.matmul_kernel, config=config), [a, b], a.astype(float) @ b


def branches() -> Case:
    """Each thread block takes another way through an indexed branch, and computes on pairs."""
    ways = [lambda x, y: x * y + 3, lambda x, y: x + y, lambda x, y: x * y, lambda x, y: x - y]

    def body(left: Any, right: Any, out: Any) -> None:
        def take(index: int) -> None:
            x, y = (gpu_load(z, plgpu.Layout.TCGEN05) for z in (left, right))
            gpu_store(out.at[index], ways[index](x, y))

        lax.switch(lax.axis_index("way"), [functools.partial(take, i) for i in range(len(ways))])

    run = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(ways), 128, 8), jnp.float32),
        grid=(len(ways),),
        grid_names=("way",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    arguments = normal((128, 8), (128, 8), dtype=np.float32)
    return run, arguments, np.stack([way(*arguments) for way in ways])


def chain(fault: str = "", layouts: tuple[str, str] = ("TCGEN05", "TCGEN05")) -> Case:
    """``c + (a @ b.T) @ b + a.T @ b``. One warpgroup issues the products. The other stores ``c``
    and rounds the first product in tensor memory, by one layout, and reads the sum by another."""
    inner, outer = (getattr(plgpu.Layout, name) for name in layouts)

    def unless(planted: str, action: Any, *arguments: Any) -> None:
        if fault != planted:
            action(*arguments)

    def multiply(left: Any, right: Any, a: Any, b: Any, tensors: Any, barriers: Any) -> None:
        (scores, rounded, total), (loaded, scored, stored, summed) = tensors, barriers
        for source, buffer in ((left, a), (right, b)):
            plgpu.copy_gmem_to_smem(source, buffer, loaded)
        unless("no wait for a load", plgpu.barrier_wait, loaded)
        adds = fault == "adds to nothing"
        plgpu.tcgen05_mma(scores, a, b.transpose((1, 0)), scored, accumulate=adds)
        if fault == "operand overwritten":
            plgpu.copy_gmem_to_smem(left, b, loaded)
        unless("no wait for the stores", plgpu.barrier_wait, stored)
        plgpu.tcgen05_mma(total, rounded, b)
        if fault == "products of two shapes":
            plgpu.tcgen05_mma(total.at[:, :64], rounded, b.at[:, :64])
        plgpu.tcgen05_mma(total, a.transpose((1, 0)), b)
        unless("no commit", plgpu.tcgen05_commit_arrive, summed)
        if fault == "exit before a commit":
            plgpu.tcgen05_commit_arrive(scored)

    def compute(c: Any, out: Any, tensors: Any, barriers: Any) -> None:
        (scores, rounded, total), (_, scored, stored, summed) = tensors, barriers
        plgpu.async_store_tmem(total, gpu_load(c, inner))
        unless("scores read early", plgpu.barrier_wait, scored)
        products = plgpu.async_load_tmem(scores, layout=inner)
        plgpu.async_store_tmem(rounded, products.astype(rounded.dtype))
        unless("stores not awaited", plgpu.commit_tmem)
        plgpu.barrier_arrive(stored)
        if fault == "operand stored again":
            plgpu.async_store_tmem(rounded, products.astype(rounded.dtype))
        plgpu.barrier_wait(summed)
        start = 1024 * lax.axis_index("group") if fault == "columns out of bounds" else 0
        value = plgpu.async_load_tmem(total.at[:, pl.ds(start, 128)], layout=outer)
        unless("load not awaited", plgpu.wait_load_tmem)
        gpu_store(out, value)

    def body(left: Any, right: Any, c: Any, out: Any, a: Any, b: Any, *rest: Any) -> None:
        pl.when(lax.axis_index("group") == 0)(lambda: multiply(left, right, a, b, *rest))
        pl.when(lax.axis_index("group") == 1)(lambda: compute(c, out, *rest))

    square = (128, 128)
    run = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(square, jnp.float32),
        scratch_types=[
            *[plgpu.SMEM(square, jnp.float16, transforms=SWIZZLED)] * 2,
            (
                plgpu.TMEM(square, jnp.float32),
                plgpu.TMEM(square, jnp.float16, packed=True),
                plgpu.TMEM(square, jnp.float32),
            ),
            (
                plgpu.Barrier(num_arrivals=2),
                plgpu.Barrier(orders_tensor_core=True),
                plgpu.Barrier(orders_tensor_core=fault != "no fences"),
                plgpu.Barrier(orders_tensor_core=True),
            ),
        ],
        num_threads=2,
        thread_name="group",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    (a, b), [c] = normal(square, square), normal(square, dtype=np.float32)
    x, y = a.astype(float), b.astype(float)
    return run, [a, b, c], c + x @ y.T @ y + x.T @ y
