"""Calls a Mosaic GPU kernel on trees of arrays: in place, under ``vmap``, in ``shard_map``."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat import vary, varying_axes
from charm_jax._base.compat.mosaic import gpu_kernel
from charm_jax.kernels.pallas.tile_scheduler import TileScheduler


@dataclass(frozen=True)
class Launch:
    """Runs ``body(tile index, warpgroup, inputs, results, scratch)`` on every warpgroup of a grid
    that has a thread block for each of the scheduler's work tiles.

    Every array's first axis is the batch, or 1 for an input that all examples share. The body gets
    refs to its own example's part.
    """

    name: str
    body: Callable[..., None]
    batch: int
    scheduler: TileScheduler
    warpgroups: int
    results: Mapping[str, jax.ShapeDtypeStruct]  # without the batch
    scratch: object
    interpret: bool

    def __call__(self, inputs: object, carry: Mapping[str, Array]) -> dict[str, Array]:
        """The results named in ``carry`` start with its values, and take its memory."""
        axes = varying_axes((inputs, carry))
        return vary(self._mappable(inputs, dict(carry)), axes)

    def _mappable(self, inputs: object, carry: dict[str, Array]) -> dict[str, Array]:
        call = jax.custom_batching.custom_vmap(self._run)
        call.def_vmap(self._run_mapped)
        refusing = jax.custom_jvp(call)
        refusing.defjvp(_refuse_derivative)
        return refusing(inputs, carry)

    def _run_mapped(
        self, size: int, mapped: Sequence[object], inputs: object, carry: dict[str, Array]
    ) -> tuple[dict[str, Array], dict[str, bool]]:
        """A mapped axis joins the batch, so that it costs one launch and keeps the aliases."""

        def join(x: Array, is_mapped: bool) -> Array:
            rest = x.shape[1 + is_mapped :]
            return jnp.broadcast_to(x, (size, self.batch, *rest)).reshape(-1, *rest)

        def join_unless_shared(x: Array, is_mapped: bool) -> Array:
            return join(x, is_mapped) if is_mapped or x.shape[0] > 1 else x

        results = replace(self, batch=size * self.batch)._mappable(
            jax.tree.map(join_unless_shared, inputs, mapped[0]),
            jax.tree.map(join, carry, mapped[1]),
        )
        split = {name: x.reshape(size, self.batch, *x.shape[1:]) for name, x in results.items()}
        return split, dict.fromkeys(split, True)

    def _run(self, inputs: object, carry: dict[str, Array]) -> dict[str, Array]:
        leaves, structure = jax.tree.flatten(inputs)
        names = list(self.results)

        def kernel(*refs: Any) -> None:
            index = self.scheduler.tile_index(lax.axis_index("thread_block"), self.batch)
            parts = [ref.at[index.example if ref.shape[0] > 1 else 0] for ref in refs]
            body = functools.partial(
                self.body,
                index,
                lax.axis_index("warpgroup"),
                jax.tree.unflatten(structure, parts[: len(leaves)]),
                dict(zip(names, parts[-len(names) :], strict=True)),
            )
            pl.run_scoped(body, self.scratch, collective_axes="warpgroup")

        # One flat grid: thread blocks start in its order, and it has room for 2^31 of them.
        mesh = plgpu.Mesh(
            grid=(self.scheduler.thread_blocks(self.batch),),
            grid_names=("thread_block",),
            num_threads=self.warpgroups,
            thread_name="warpgroup",
            kernel_name=self.name,
        )
        results = gpu_kernel(
            kernel,
            mesh,
            [*leaves, *carry.values()],
            [jax.ShapeDtypeStruct((self.batch, *x.shape), x.dtype) for x in self.results.values()],
            {len(leaves) + i: names.index(name) for i, name in enumerate(carry)},
            name=self.name,
            interpret=self.interpret,
            compiler_params=plgpu.CompilerParams(
                approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
        )
        return dict(zip(names, results, strict=True))


def _refuse_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        'the pallas kernel has no second derivatives; pass implementation="xla" to attention'
    )
