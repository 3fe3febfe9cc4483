"""The mesh that a model runs on, and the options for how it computes there."""

import dataclasses
import math
from typing import TypedDict, TypeVar, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

import cais_jax
import charm_jax
from cais_jax.matmuls.modes.table import MODES, Mode
from charm_jax._base import compat
from charm_jax.attention.keywords import Implementation, ScheduleLike
from charm_jax.layouts import Layout, check_layout
from charm_models.parallel.remat import Remat, pinned_policy

AXES = ("data", "seq", "tensor")
DTYPES = ("float32", "bfloat16")
Tree = TypeVar("Tree")


class _Keywords(TypedDict, total=False):
    dtype: DTypeLike
    schedule: ScheduleLike
    topology: charm_jax.Topology | None
    implementation: Implementation
    tensor_mode: Mode
    partial_dtype: DTypeLike | None
    switch: cais_jax.Switch | None


class LayerKeywords(_Keywords, total=False):
    """The options of `Parallelism`, as a layer takes them."""

    mesh: Mesh | None


class ParallelKeywords(_Keywords, total=False):
    """The options of `Parallelism`, as the functions that make a model take them."""

    layout: Layout
    remat: Remat


@dataclasses.dataclass(frozen=True)
class Parallelism:
    """A mesh with any of the axes ``data``, ``seq`` and ``tensor``, and a model's options on it.

    Attributes:
        dtype: The compute dtype. Weights stay float32.
        schedule, topology, implementation: Passed to ``charm_jax``'s attention.
        tensor_mode, switch, partial_dtype: Passed to ``cais_jax``'s matmuls. Partial sums travel
            in ``dtype`` by default.
        remat: What the backward pass recomputes: a name in `remat.POLICIES`, or ``"auto"`` for the
            fastest that fits the device. True is ``"recompute"``, and False is ``"save_all"``.
        layout: The order of the tokens over ``seq`` while a loss is computed.
        packed_window: A promise that no token of a packed document is further than this from the
            document's start. Attention uses it as a sliding window, to skip distant shards.
    """

    mesh: Mesh
    dtype: DTypeLike = "float32"
    schedule: ScheduleLike = "auto"
    topology: charm_jax.Topology | None = None
    implementation: Implementation = None
    tensor_mode: Mode = "auto"
    switch: cais_jax.Switch | None = None
    remat: Remat = "auto"
    partial_dtype: DTypeLike | None = None
    layout: Layout = "zigzag"
    packed_window: int | None = None

    def __post_init__(self) -> None:
        if unknown := set(self.mesh.axis_names) - set(AXES):
            raise ValueError(f"the mesh has an axis {unknown.pop()!r}; use only {', '.join(AXES)}")
        if len(set(self.mesh.axis_types)) > 1:
            raise ValueError("the mesh mixes Explicit and Auto axes; make them all of one type")
        check_layout(self.layout, 0, 1)
        pinned_policy(self.remat)
        if not is_supported(self.dtype):
            raise ValueError(f"can't compute in {self.dtype}; choose {' or '.join(DTYPES)}")
        if self.partial_dtype is not None and not is_supported(self.partial_dtype):
            raise ValueError(
                f"can't send partial sums in {self.partial_dtype}; choose {' or '.join(DTYPES)}"
            )
        if self.tensor_mode not in MODES:
            raise ValueError(
                f"unknown tensor mode {self.tensor_mode!r}; choose from {', '.join(MODES)}"
            )
        if self.switch is not None and self.tensor_mode != "switch":
            raise ValueError(f'a switch has no use in {self.tensor_mode} mode; use mode "switch"')
        if self.topology is None and "seq" in self.mesh.axis_names:
            # Only here can the devices be seen: inside `jit` the mesh is abstract.
            object.__setattr__(self, "topology", charm_jax.Topology.from_mesh(self.mesh, "seq"))

    def size(self, *axes: str) -> int:
        """The product of these axes' sizes. An axis that the mesh lacks has size 1."""
        return math.prod(self.mesh.shape.get(axis, 1) for axis in axes)

    def axes(self, *names: str) -> tuple[str, ...]:
        """Those of ``names`` that the mesh has."""
        return tuple(name for name in names if name in self.mesh.axis_names)

    def sharding(self, spec: P) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def place(self, x: Array, spec: P) -> Array:
        """Reshards under ``jit``, on Explicit axes or Auto ones."""
        move = jax.sharding.reshard if self.mesh.explicit_axes else lax.with_sharding_constraint
        return move(x, self.sharding(spec))

    def vary(self, tree: Tree) -> Tree:
        """Inside ``shard_map``: types each array as varying over all the mesh's axes."""
        return compat.vary(tree, self.mesh.axis_names)

    @property
    def token_spec(self) -> P:
        """``[B/d, T/(s·t)]``: outside the matmuls, ``tensor`` splits the sequence further."""
        return P(self.axes("data") or None, self.axes("seq", "tensor") or None)

    @property
    def sequence_spec(self) -> P:
        """``[B/d, T/s]``, as attention sees the tokens."""
        return P(self.axes("data") or None, self.axes("seq") or None)

    def padded_length(self, length: int) -> int:
        """``length``, rounded up so that it splits over ``seq`` in any layout, and over
        ``tensor``."""
        unit = self.size("seq") * math.lcm(2, self.size("tensor"))
        return -(-length // unit) * unit

    def pad(self, x: Array, spec: P) -> Array:
        """Under ``jit``: zero-pads a global ``[B, T, ...]`` to fit the mesh, and shards it."""
        spare = -len(x) % self.size("data"), self.padded_length(x.shape[1]) - x.shape[1]
        if any(spare):
            x = self.place(x, self._spec_without(spare))
            x = jnp.pad(x, [(0, n) for n in (*spare, *[0] * (x.ndim - 2))])
        return self.place(x, spec)

    def unpad(self, x: Array, shape: tuple[int, ...]) -> Array:
        spare = len(x) - shape[0], x.shape[1] - shape[1]
        if not any(spare):
            return x
        return self.place(x, self._spec_without(spare))[: shape[0], : shape[1]]

    def _spec_without(self, spare: tuple[int, int]) -> P:
        """`token_spec`, with each padded axis unsharded: its true size does not divide evenly."""
        return P(*(None if n else names for n, names in zip(spare, self.token_spec, strict=True)))

    def local_tokens(self, x: Array) -> Array:
        """Inside ``shard_map``: this device's slice, ``[B/d, T/s] -> [B/d, T/(s·t)]``."""
        if self.size("tensor") == 1:
            return x
        size = x.shape[1] // self.size("tensor")
        return lax.dynamic_slice_in_dim(x, lax.axis_index("tensor") * size, size, 1)

    @property
    def layer_options(self) -> LayerKeywords:
        options = {k: v for k, v in vars(self).items() if k not in ("layout", "remat")}
        return cast(LayerKeywords, options)


def is_supported(dtype: DTypeLike) -> bool:
    return any(dtype == name or dtype == jnp.dtype(name) for name in DTYPES)


def parallelism(mesh: Mesh | None = None, **options: Unpack[ParallelKeywords]) -> Parallelism:
    """A `Parallelism` on ``mesh``, which defaults to that of ``jax.set_mesh``, or to one device."""
    if mesh is None:
        mesh = compat.ambient_concrete_mesh()
    if mesh is None:
        mesh = Mesh(np.array(jax.local_devices()[:1]), ("seq",))
    return Parallelism(mesh, **options)
