"""Sharded parameters: what each one is, and over which mesh axes it is stored.

A parameter's shape never depends on the mesh, so a checkpoint opens on any. Matrices are split over
``tensor`` by head or hidden unit, and over the other mesh axes along the model's width (FSDP). Each
parameter records the result in Flax's ``out_sharding`` metadata.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.tensor import ModelSizes, splits_evenly

Tree = TypeVar("Tree")
MeshAxes = str | tuple[str, ...] | None  # One entry of a PartitionSpec.


@dataclasses.dataclass(frozen=True)
class ParamSpec:
    """Describes one parameter of the built-in layers. It is kept in the parameter's metadata.

    Attributes:
        kind: A projection's ``matrix``, an embedding ``table``, a LoRA ``adapter``, or a ``vector``
            such as a bias. FSDP shards matrices and tables. Matrices and adapters are cast to the
            compute dtype. Weight decay applies to all but vectors.
        axes: Its logical axes, each named by the field of ``config`` that gives its size. The
            leading axis that stacks the layers is not listed.
        stddev: The standard deviation of its initial values, or None if they are not normal.
    """

    kind: Literal["matrix", "table", "adapter", "vector"]
    axes: tuple[str, ...]
    config: ModelSizes = dataclasses.field(repr=False)
    stddev: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.config, axis) for axis in self.axes)

    def mesh_axes(self, parallel: Parallelism, fsdp: bool = True) -> tuple[MeshAxes, ...]:
        """The mesh axes that split each logical axis. Without ``fsdp``, the width stays whole."""
        even = (axis for axis in self.axes if splits_evenly(self.config, parallel, axis))
        split: dict[str, MeshAxes] = dict.fromkeys(even, "tensor")
        if self.kind in ("matrix", "table") and fsdp:
            free = ("data", "seq") if split else ("data", "seq", "tensor")
            split["width"] = _fsdp_axes(self.config, parallel, free)
        return tuple(map(split.get, self.axes))

    def metadata(self, parallel: Parallelism, ndim: int) -> dict[str, Any]:
        """The keywords for an ``nnx.Param`` with this spec and ``ndim`` axes."""
        entries = (None,) * (ndim - len(self.axes)) + self.mesh_axes(parallel)
        # Eager sharding would use the ambient mesh, which need not be the model's.
        return {"param_spec": self, "out_sharding": entries, "eager_sharding": False}


def make_param(
    spec: ParamSpec, parallel: Parallelism, rngs: nnx.Rngs, fill: ArrayLike = 0
) -> nnx.Param:
    """A new parameter on the mesh: random if the spec has a ``stddev``, else full of ``fill``."""
    if spec.stddev is None:
        value = jnp.full(spec.shape, fill, jnp.float32)
    else:
        value = jax.random.normal(rngs.params(), spec.shape, jnp.float32) * spec.stddev
    metadata = spec.metadata(parallel, value.ndim)
    return nnx.Param(put_on_mesh(value, parallel, P(*metadata["out_sharding"])), **metadata)


def put_on_mesh(x: Array, parallel: Parallelism, spec: P) -> Array:
    """Shards an array, whether or not it is being traced."""
    if not isinstance(x, jax.core.Tracer):
        return jax.device_put(x, parallel.sharding(spec))
    return parallel.place(x, spec) if parallel.mesh.size > 1 else x


def param_spec(weight: object) -> ParamSpec | None:
    """The spec in a parameter's metadata. Parameters of a user's own layers have none."""
    return weight.get_metadata().get("param_spec") if isinstance(weight, nnx.Variable) else None


def partition_spec(weight: object) -> P:
    """How a variable is sharded. A bare array in a module is replicated."""
    return nnx.get_partition_spec(weight).get_value() if is_variable(weight) else P()  # type: ignore[attr-defined]


def is_variable(x: object) -> bool:
    return isinstance(x, nnx.Variable)


def map_variables(function: Callable[[nnx.Variable], nnx.Variable], tree: Tree) -> Tree:
    """A copy of a module, or of any tree, with ``function`` applied to each ``nnx.Variable``."""
    return jax.tree.map(lambda x: function(x) if is_variable(x) else x, tree, is_leaf=is_variable)


def _fsdp_axes(
    config: ModelSizes, parallel: Parallelism, free: tuple[str, ...]
) -> tuple[str, ...] | None:
    """The subset of the ``free`` mesh axes that divides the width into the most shards."""
    useful = [axis for axis in free if parallel.size(axis) > 1]
    choices = (c for n in range(len(useful) + 1) for c in itertools.combinations(useful, n))
    fitting = (choice for choice in choices if config.width % parallel.size(*choice) == 0)
    return max(fitting, key=lambda choice: parallel.size(*choice)) or None
