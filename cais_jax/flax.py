"""``dot_general`` hooks that make Flax's dense and attention layers tensor-parallel."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from cais_jax._base import axes
from cais_jax._base.dtypes import common
from cais_jax.matmuls import arguments, collective, global_arrays
from cais_jax.matmuls.contraction import Contraction
from cais_jax.matmuls.modes.table import Mode
from cais_jax.switch.settings import Switch
from charm_jax._base.overlap import AxisName
from charm_jax.sharding import meshes

__all__ = ["column_parallel", "row_parallel"]

_Axes = tuple[Sequence[int], Sequence[int]]


def column_parallel(
    axis_name: AxisName = "tensor",
    *,
    sequence_axis: int | None = -2,
    mode: Mode = "auto",
    switch: Switch | None = None,
    partial_dtype: DTypeLike | None = None,
    leading_spec: P | None = None,
) -> "DotGeneral":
    """For a layer whose output features, or heads, are sharded: runs `all_gather_matmul`.

    Args:
        axis_name: The mesh axis, or a tuple of them. With no mesh, the hook is a plain matmul.
        sequence_axis: The axis of the input, seen as ``[..., K]``, that is sharded over
            ``axis_name`` between layers. None if none is.
        mode, switch, leading_spec: As in `all_gather_matmul`.
        partial_dtype: The dtype in which partial sums are sent: by default the layer's dtype, as
        XLA's do.
    """
    return DotGeneral(False, axis_name, sequence_axis, mode, switch, partial_dtype, leading_spec)


def row_parallel(
    axis_name: AxisName = "tensor",
    *,
    sequence_axis: int | None = -2,
    mode: Mode = "auto",
    switch: Switch | None = None,
    partial_dtype: DTypeLike | None = None,
    leading_spec: P | None = None,
) -> "DotGeneral":
    """For a layer whose input features, or heads, are sharded: runs `matmul_reduce_scatter`, or
    `matmul_all_reduce` with ``sequence_axis=None``. The arguments are `column_parallel`'s."""
    return DotGeneral(True, axis_name, sequence_axis, mode, switch, partial_dtype, leading_spec)


@dataclasses.dataclass(frozen=True)
class DotGeneral:
    """A replacement for ``lax.dot_general`` that runs a collective matmul.

    Equal hooks compare equal, so that modules that hold them share their compiled programs.
    """

    is_row_parallel: bool
    axis_name: AxisName
    sequence_axis: int | None
    mode: Mode
    switch: Switch | None
    partial_dtype: DTypeLike | None
    leading_spec: P | None

    def __post_init__(self) -> None:
        arguments.switch_for(self.mode, self.switch)
        object.__setattr__(self, "axis_name", meshes.checked_names("axis_name", self.axis_name))

    def __call__(
        self,
        lhs: Array,
        rhs: Array,
        dimension_numbers: tuple[_Axes, _Axes],
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        *,
        out_sharding: NamedSharding | P | None = None,
    ) -> Array:
        (left, right), (batch, _) = dimension_numbers
        if len(batch):
            raise ValueError(
                "a tensor-parallel kernel can't have batch axes; drop them or the hook"
            )
        contraction = Contraction(tuple(left), tuple(right))
        x = contraction.rows(jnp.asarray(lhs))
        y = None
        if meshes.find(None, [x, rhs]) is not None:
            y = self._product(x, contraction, rhs, precision, preferred_element_type)
        if y is None:
            options = precision, preferred_element_type
            return lax.dot_general(lhs, rhs, dimension_numbers, *options, out_sharding=out_sharding)
        y = contraction.result(y, rhs.shape)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    def _product(
        self,
        x: Array,
        contraction: Contraction,
        kernel: Array,
        precision: lax.PrecisionLike,
        preferred: DTypeLike | None,
    ) -> Array | None:
        """``x @ kernel`` with its collective, or None if a plain matmul will do."""
        axis = self.sequence_axis
        if axis is not None:
            axis = arguments.leading_axis("sequence_axis", axis, x)
        mode, name, heads = self.mode, self.axis_name, kernel.shape[len(contraction.of_weight) :]
        projects_heads = not self.is_row_parallel and len(heads) > 1
        if projects_heads and mode == "auto":
            mode = "barrier"  # Q, K and V read the same rows, and XLA merges only its collectives.
        if sharding := global_arrays.find(name, self.leading_spec, x, kernel):
            # A step of decoding has too few tokens to shard, and GQA may have too few heads.
            if axis is not None and x.shape[axis] % sharding.shards(axis):
                axis = None
            if projects_heads and heads[0] % sharding.devices:
                return None
        if axis is None and not self.is_row_parallel:
            return None
        w = contraction.matrix(kernel)
        dtype = common(x, w) if preferred is None else jnp.dtype(preferred)
        if (
            sharding is None
            and axis is not None
            and mode == "barrier"
            and self.partial_dtype is None
        ):
            return self._plain_collectives(x, w, axis, precision, dtype)
        usual = dtype if jnp.issubdtype(dtype, jnp.floating) else None
        partial_dtype = usual if self.partial_dtype is None else self.partial_dtype
        options = arguments.keywords(mode, self.switch, precision, dtype, partial_dtype)
        options["leading_spec"] = self.leading_spec
        if axis is None:
            return collective.matmul_all_reduce(x, w, axis_name=name, **options)
        if self.is_row_parallel:
            return collective.matmul_reduce_scatter(
                x, w, axis_name=name, scatter_axis=axis, **options
            )
        return collective.all_gather_matmul(x, w, axis_name=name, gather_axis=axis, **options)

    def _plain_collectives(
        self, x: Array, w: Array, axis: int, precision: lax.PrecisionLike, dtype: jnp.dtype
    ) -> Array:
        """The product as a plain matmul and a ``lax`` collective, which `fuse` can recognise."""
        matmul = functools.partial(jnp.matmul, precision=precision, preferred_element_type=dtype)
        if not self.is_row_parallel:
            return matmul(lax.all_gather(x, self.axis_name, axis=axis, tiled=True), w)
        axes.check_divides(x, axis, self.axis_name)
        return lax.psum_scatter(matmul(x, w), self.axis_name, scatter_dimension=axis, tiled=True)
