"""Lets the matmuls take global arrays: shards the operands, and calls again in ``shard_map``."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
from jax import Array, P

from cais_jax.matmuls import arguments
from cais_jax.matmuls.arguments import Weights
from charm_jax._base.overlap import AxisName
from charm_jax.sharding import meshes
from charm_jax.sharding.meshes import AnyMesh, Names

# By keyword: an array, a tuple of them or None, and how each is to be sharded.
Operands = Mapping[str, tuple[Any, P]]


@dataclasses.dataclass(frozen=True)
class GlobalSharding:
    """How a matmul's global arrays are sharded over a mesh.

    Attributes:
        names: The tensor-parallel mesh axes.
        leading: For each leading axis of ``x``, the other mesh axes that shard it, as data
            parallelism shards the batch.
    """

    mesh: AnyMesh
    names: Names
    leading: tuple[Names, ...]

    @property
    def devices(self) -> int:
        return meshes.size(self.mesh, self.names)

    def shards(self, axis: int) -> int:
        """The number of shards along ``axis`` when the tensor axes shard it too."""
        return meshes.size(self.mesh, self.leading[axis] + self.names)

    def whole(self) -> P:
        """The spec of activations that are replicated over the tensor axes."""
        return P(*(names or None for names in self.leading))

    def columns(self) -> P:
        """The spec of activations whose features the tensor axes shard."""
        return P(*self.whole(), self.names)

    def rows(self, x: Array, axis: int) -> tuple[Array, P]:
        """``x``, and the spec in which the tensor axes shard its ``axis``."""
        _check_divides("x", x, axis, self.shards(axis))
        spec = list(self.whole())
        spec[axis] = self.leading[axis] + self.names
        return x, P(*spec)

    def weights(self, name: str, w: Weights, width: int, split: int) -> tuple[Any, P]:
        """The weights, and the spec in which the tensor axes shard their axis ``split``."""
        ws = arguments.weight_tuple(name, w, width)
        for each in ws:
            _check_divides(name, each, split, self.devices)
        return ws if arguments.is_many(w) else ws[0], P(*[None] * split, self.names)

    def call(
        self, function: Callable[..., Any], operands: Operands, results: Any, **static: Any
    ) -> Any:
        """Runs ``function`` in a ``shard_map`` whose out_specs are ``results``."""
        specs = tuple((name, spec) for name, (_, spec) in operands.items())
        mapped = _mapped(self, function, specs, results, tuple(static.items()))
        return mapped({name: value for name, (value, _) in operands.items()})


def find(
    axis_name: AxisName, leading_spec: P | None, x: Array, others: object
) -> GlobalSharding | None:
    """How a call's global arrays are sharded, or None if a ``shard_map`` binds ``axis_name``."""
    names = meshes.checked_names("axis_name", axis_name)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not names or not set(names).isdisjoint(manual):
        if leading_spec is not None:
            raise ValueError("leading_spec is for global arrays; inside shard_map, drop it")
        return None
    mesh = meshes.find(None, [x, *jax.tree.leaves(others)])
    if mesh is None:
        raise ValueError(
            f"axis_name is {axis_name!r} and there is no mesh; use jax.set_mesh, or call this"
            " inside jax.shard_map"
        )
    if not set(names) <= set(mesh.axis_names):
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of the mesh; use one of {mesh.axis_names}"
        )
    if leading_spec is not None:
        given = _checked_spec(leading_spec, mesh, x)
    elif hidden := meshes.unnamed_auto_axes(mesh, names):
        # A `shard_map` that left them to XLA would gather the batch at every collective.
        raise ValueError(
            f"the mesh has the Auto axes {hidden}, and jit hides what they shard; pass"
            f" leading_spec=P({hidden[0]!r}) if that one shards x's first axis, or P() if none does"
        )
    else:
        given = [meshes.visible_axes(jax.typeof(x), axis) for axis in range(x.ndim - 1)]
    leading = tuple(tuple(name for name in each if name not in names) for each in given)
    sharding = GlobalSharding(jax.sharding.get_abstract_mesh() if manual else mesh, names, leading)
    for axis, each in enumerate(leading):
        _check_divides("x", x, axis, meshes.size(mesh, each))
    return sharding


def _checked_spec(spec: P, mesh: AnyMesh, x: Array) -> list[Names]:
    if not isinstance(spec, P) or len(spec) >= x.ndim:
        raise ValueError(
            f"leading_spec is {spec!r}; give a jax.P for at most the {x.ndim - 1} leading axes of x"
        )
    given = [meshes.checked_names("leading_spec", names or ()) for names in spec]
    free = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)
    if unknown := [name for names in given for name in names if name not in free]:
        raise ValueError(f"leading_spec names the axis {unknown[0]!r}; use only {free}")
    return given + [()] * (x.ndim - 1 - len(given))


@functools.lru_cache(maxsize=256)
def _mapped(
    sharding: GlobalSharding,
    function: Callable[..., Any],
    specs: tuple[tuple[str, P], ...],
    results: Any,
    static: tuple[tuple[str, Hashable], ...],
) -> Callable[[dict[str, Any]], Any]:
    mesh = sharding.mesh
    inside = jax.shard_map(
        lambda operands: function(**operands, axis_name=sharding.names, **dict(static)),
        mesh=mesh,
        in_specs=(dict(specs),),
        out_specs=results,
        axis_names={*mesh.explicit_axes, *mesh.auto_axes},
    )

    @jax.jit
    def on_global_arrays(operands: dict[str, Any]) -> Any:
        # Under FSDP this gathers the weights, and XLA scatters their gradients.
        place = functools.partial(meshes.reshard, mesh=mesh)
        return inside(
            {
                name: jax.tree.map(functools.partial(place, spec=spec), operands[name])
                for name, spec in specs
            }
        )

    return on_global_arrays


def _check_divides(name: str, x: Array, axis: int, shards: int) -> None:
    if (length := x.shape[axis]) % shards:
        raise ValueError(
            f"axis {axis} of {name} has length {length}, which does not divide among {shards}"
            f" devices; pad it to {length + -length % shards}"
        )
