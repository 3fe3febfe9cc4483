"""A ``shard_map`` under a ``vmap`` whose axis is sharded.

JAX leaves such an axis to the partitioner if it is Explicit, and no kernel can be partitioned. With
``spmd_axis_name`` it mistypes a custom VJP. So the call waits in a primitive until the ``vmap``
reaches it, and then becomes a ``shard_map`` over that axis too, around a plain ``vmap``.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, P
from jax._src import core as private_core
from jax._src.interpreters.batching import AxisData
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, Mesh

from charm_jax._base.compat import vary


def sharded_axes(mesh: Mesh | AbstractMesh) -> frozenset[str]:
    """The mesh's axes that shard the surrounding ``vmap``s."""
    env = private_core.get_axis_env()
    names = env.spmd_axis_names | env.explicit_mesh_axis_names
    return frozenset(n for n in _free_axes(mesh) if n in names)


def _free_axes(mesh: Mesh | AbstractMesh) -> set[str]:
    return set(mesh.axis_names) - set(jax.sharding.get_abstract_mesh().manual_axes)


@dataclass(frozen=True, eq=False)
class ShardMap:
    """``jax.shard_map`` over all the axes that are not yet manual, but those ``left``."""

    function: Callable[..., Sequence[Array]]
    mesh: Mesh | AbstractMesh
    in_specs: tuple[P, ...]
    out_specs: tuple[P, ...]
    left: frozenset[str] = frozenset()

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self.after(sharded_axes(self.mesh), *arrays)

    def after(self, awaited: frozenset[str], *arrays: Array) -> Sequence[Array]:
        """Runs once the ``vmap``s over the ``awaited`` axes have been applied."""
        if not awaited:
            return self._run(*arrays)
        jaxpr = jax.make_jaxpr(self._run)(*arrays)
        return _waiting.bind(*arrays, call=self, awaited=awaited, jaxpr=jaxpr)

    def _run(self, *arrays: Array) -> Sequence[Array]:
        nested = bool(jax.sharding.get_abstract_mesh().manual_axes)
        with _without_sharded_vmaps():
            return jax.shard_map(
                lambda *shards: tuple(self.function(*shards)),
                mesh=None if nested else self.mesh,
                in_specs=self.in_specs,
                out_specs=self.out_specs,
                axis_names=_free_axes(self.mesh) - self.left,
            )(*arrays)

    def __repr__(self) -> str:
        return f"{self.in_specs} -> {self.out_specs}"


@contextlib.contextmanager
def _without_sharded_vmaps() -> Iterator[None]:
    env = private_core.get_axis_env()
    private_core.trace_ctx.set_axis_env(private_core.AxisEnv(env.axis_sizes))
    try:
        yield
    finally:
        private_core.trace_ctx.set_axis_env(env)


def _batch(
    axis: AxisData,
    arrays: Sequence[Array],
    dimensions: Sequence[int | None],
    *,
    call: ShardMap,
    awaited: frozenset[str],
    jaxpr: ClosedJaxpr,
) -> tuple[Sequence[Array], list[int | None]]:
    names = tuple(n for n in axis.spmd_name or axis.explicit_mesh_axis or () if n in awaited)
    awaited -= set(names)
    if all(d is None for d in dimensions):
        return call.after(awaited, *arrays), [None] * len(call.out_specs)
    in_axes = tuple(None if d is None else 0 for d in dimensions)

    def batched(*shards: Array) -> Sequence[Array]:
        # Out here, or a gradient for each example would be summed over the devices.
        return jax.vmap(call.function, in_axes)(*vary(shards, names))

    def widened(spec: P) -> P:
        return P(names or None, *spec)

    in_specs = (s if d is None else widened(s) for s, d in zip(call.in_specs, in_axes, strict=True))
    out_specs = map(widened, call.out_specs)
    wider = ShardMap(batched, call.mesh, tuple(in_specs), tuple(out_specs), call.left - set(names))
    arrays = [
        x if not d else jnp.moveaxis(x, d, 0) for x, d in zip(arrays, dimensions, strict=True)
    ]
    return wider.after(awaited, *arrays), [0] * len(call.out_specs)


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array],
    *,
    call: ShardMap,
    awaited: frozenset[str],
    jaxpr: ClosedJaxpr,
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Only for ``vmap(grad(...))``, whose backward pass has to repeat the forward one."""
    moving = [i for i, x in enumerate(tangents) if type(x) is not ad.Zero]

    def merged(arrays: Sequence[Array], moved: Sequence[Array]) -> list[Array]:
        others = dict(zip(moving, moved, strict=True))
        return [others.get(i, x) for i, x in enumerate(arrays)]

    def gradients(*shards: Array) -> Sequence[Array]:
        inputs, cotangents = shards[: len(call.in_specs)], shards[len(call.in_specs) :]
        _, back = jax.vjp(
            lambda *moved: tuple(call.function(*merged(inputs, moved))),
            *(inputs[i] for i in moving),
        )
        return back(cotangents)

    transposed = replace(
        call,
        function=gradients,
        in_specs=call.in_specs + call.out_specs,
        out_specs=tuple(call.in_specs[i] for i in moving),
    )

    @jax.custom_vjp
    def run(moved: list[Array], arrays: list[Array]) -> list[Array]:
        return _waiting.bind(*merged(arrays, moved), call=call, awaited=awaited, jaxpr=jaxpr)

    run.defvjp(
        lambda moved, arrays: (run(moved, arrays), merged(arrays, moved)),
        lambda arrays, cotangents: (list(transposed(*arrays, *cotangents)), None),
    )
    return jax.jvp(
        lambda *moved: run(list(moved), list(primals)),
        [primals[i] for i in moving],
        [tangents[i] for i in moving],
    )


def _evaluate(*arrays: Array, jaxpr: ClosedJaxpr, **_: object) -> Sequence[Array]:
    with _without_sharded_vmaps():
        return jaxpr_as_fun(jaxpr)(*arrays)


_waiting = Primitive("shard_map_under_vmap")
_waiting.multiple_results = True
_waiting.def_impl(_evaluate)
_waiting.def_abstract_eval(lambda *avals, jaxpr, **_: jaxpr.out_avals)
mlir.register_lowering(_waiting, mlir.lower_fun(_evaluate, multiple_results=True))
batching.fancy_primitive_batchers[_waiting] = _batch
ad.primitive_jvps[_waiting] = _jvp
