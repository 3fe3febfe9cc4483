"""The checked, hashable options that every part of a collective matmul is handed."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from cais_jax.switch.settings import Switch
from charm_jax._base.overlap import AxisName

Arrays = tuple[Array, ...]
DTypes = tuple[jnp.dtype, ...]


@dataclasses.dataclass(frozen=True)
class MatmulOptions:
    """The static arguments of a collective matmul.

    Attributes:
        axis_name: The mesh axis, or axes, over which the collective runs.
        axis: The axis of the activations that is gathered or scattered. Its entries are "rows".
        mode: A name in the table of modes.
        switch: The emulated switch's settings, or None in a mode that uses none.
        precision: As in ``jnp.matmul``.
        partial_dtype: The dtype in which partial sums are sent; None for the accumulator's.
    """

    axis_name: AxisName
    axis: int
    mode: str
    switch: Switch | None
    precision: lax.PrecisionLike
    partial_dtype: jnp.dtype | None

    @property
    def devices(self) -> int:
        return lax.axis_size(self.axis_name)
