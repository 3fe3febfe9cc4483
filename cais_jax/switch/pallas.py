"""``pallas_call`` for kernels that load and reduce remote blocks through the merge unit."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, Ref, lax

from cais_jax._base import axes
from cais_jax.switch import emulation
from cais_jax.switch.launches import Argument, Launch
from cais_jax.switch.operands import BlockShape
from cais_jax.switch.rules import Event
from cais_jax.switch.settings import Switch, switch_or_default
from charm_jax._base.checks import whole_number
from charm_jax._base.overlap import AxisName


@dataclasses.dataclass(frozen=True)
class Access:
    """What one `Remote` operand does.

    Attributes:
        operand: Which, such as ``"in_specs[0]"``.
        instruction: ``"ld.cais"`` or ``"red.cais"``.
        grouped: For each step of the grid, whether its address is the same on every device.
        requests: The lines that cross the switch, over all devices.
    """

    operand: str
    instruction: str
    block_shape: BlockShape
    grouped: tuple[bool, ...] = dataclasses.field(repr=False)
    requests: int

    def __str__(self) -> str:
        why = "" if all(self.grouped) else " (the others' addresses depend on the device)"
        return (
            f"{self.operand}: {self.instruction} of {self.block_shape}, "
            f"{self.requests:,} requests, "
            f"{sum(self.grouped):,} of {len(self.grouped):,} steps grouped{why}"
        )


class Accesses(tuple[Access, ...]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no Remote operand"


def pallas_call(
    kernel: Callable[..., None],
    out_shape: Any,
    *,
    grid: int | Sequence[int],
    in_specs: Sequence[Any],
    out_specs: Any,
    axis_name: AxisName,
    switch: Switch | None = None,
) -> "Call":
    """``pl.pallas_call`` inside ``jax.shard_map``, with blocks that may be on other devices.

    Every index map takes the device's number first. Each step of the grid is a thread block, which
    loads its `Remote` inputs with ``ld.cais`` and adds its `Remote` outputs into their homes with
    ``red.cais``. Steps whose address does not depend on the device form a group. The kernel is
    interpreted and the switch is emulated, for study rather than speed.

    Args:
        kernel: Takes a ref for each input and then for each output.
        out_shape: One device's result, as a ``jax.ShapeDtypeStruct`` or a tuple of them. A `Remote`
            one starts at zero, is summed in at least 32 bits and is rounded once.
        grid: The steps along each axis; the last varies fastest.
        in_specs, out_specs: A ``pl.BlockSpec`` or a `Remote` for each array.
        axis_name: The mesh axis whose devices are numbered, or a tuple of them.
        switch: The switch's settings, and its meter.

    Returns:
        A function of the inputs. Its ``explain`` method says which accesses are grouped.
    """
    if not callable(kernel):
        raise TypeError(f"kernel={kernel!r} is not a function; pass one that takes refs")
    sizes = grid if isinstance(grid, Sequence) else (grid,)
    grid = tuple(whole_number("a size in grid", size) for size in sizes)
    return Call(kernel, out_shape, grid, in_specs, out_specs, axis_name, switch_or_default(switch))


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """What `pallas_call` returns."""

    kernel: Callable[..., object]
    out_shape: Any
    grid: tuple[int, ...]
    in_specs: Sequence[Any]
    out_specs: Any
    axis_name: AxisName
    switch: Switch

    def __call__(self, *inputs: Any) -> Any:
        axis_name = axes.mesh_axis(self.axis_name)
        inputs = axes.vary_together(jax.tree.map(jnp.asarray, inputs), axis_name)
        outputs, counts = _run(self, inputs)
        emulation.report(self.switch, counts)
        return jax.tree.unflatten(jax.tree.structure(self.out_shape), outputs)

    def explain(self, *inputs: Any, devices: int | None = None) -> Accesses:
        """A printable `Access` for each `Remote` operand. Nothing runs.

        ``inputs`` are one device's arrays or their shapes. ``devices`` is by default the size of
        the axis, inside ``shard_map`` or in the mesh of ``jax.set_mesh``.
        """
        line_bytes = self.switch.line_bytes
        devices = (
            axis_size(self, "devices") if devices is None else whole_number("devices", devices)
        )
        return Accesses(
            Access(
                operand.name,
                "ld.cais" if operand.event == Event.LOAD else "red.cais",
                operand.block_shape,
                tuple(operand.grouped.tolist()),
                int(operand.lines(line_bytes)[operand.crosses_switch].sum()),
            )
            for operand in launch_of(self, inputs, devices).remote
        )


def axis_size(call: Call, argument: str) -> int:
    """The size of the call's axis in the current mesh. With no mesh, asks for ``argument``."""
    mesh = jax.sharding.get_abstract_mesh().shape
    names = (call.axis_name,) if isinstance(call.axis_name, str) else call.axis_name
    if not set(names) <= set(mesh):
        raise ValueError(f"no mesh here has the axis {call.axis_name!r}; pass {argument}=")
    return math.prod(mesh[name] for name in names)


def launch_of(call: Call, inputs: tuple[Any, ...], devices: int) -> Launch:
    """Checks a call against its inputs, and evaluates its index maps."""
    ins = _arguments("in_specs", call.in_specs, "the inputs", inputs)
    outs = _arguments("out_specs", call.out_specs, "out_shape", call.out_shape)
    many = isinstance(call.out_shape, tuple | list)
    structure = jax.tree.structure((*inputs, *(call.out_shape if many else (call.out_shape,))))

    def kernel(*refs: Ref) -> None:
        if call.kernel(*jax.tree.unflatten(structure, refs)) is not None:
            raise ValueError("the kernel returns a value; write it to an output's ref instead")

    return Launch.of(kernel, call.grid, devices, ins, outs, call.switch.line_bytes)


def _arguments(name: str, specs: Any, owner: str, arrays: Any) -> list[Argument]:
    specs, arrays = (tuple(tree) if isinstance(tree, list) else tree for tree in (specs, arrays))
    found, structure = jax.tree.flatten_with_path(specs, is_leaf=lambda spec: spec is None)
    wanted: object = jax.tree.structure(arrays)
    if wanted != structure:
        raise ValueError(
            f"{name} is {structure} but {owner} {wanted}; give a pl.BlockSpec or a "
            "cais_jax.Remote for each array"
        )
    return [
        Argument(name + jax.tree_util.keystr(path), spec, _shape(owner, array))
        for (path, spec), array in zip(found, jax.tree.leaves(arrays), strict=True)
    ]


def _shape(owner: str, array: Any) -> jax.ShapeDtypeStruct:
    if not hasattr(array, "shape") or not hasattr(array, "dtype"):
        raise TypeError(f"found {array!r} in {owner}; give a jax.ShapeDtypeStruct or an array")
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _run(call: Call, inputs: tuple[Any, ...]) -> tuple[list[Array], emulation.RuleCounts]:
    axis_name = axes.mesh_axis(call.axis_name)
    launch = launch_of(call, inputs, lax.axis_size(axis_name))
    given = dict(zip(launch.inputs, jax.tree.leaves(inputs), strict=True))
    values, counts = emulation.run([launch], given, axis_name, call.switch)
    return [values[each].astype(each.array.dtype) for each in launch.outputs], counts


@_run.defjvp
def _no_derivative(*_: object) -> NoReturn:
    raise TypeError(
        "cais_jax.pallas_call has no derivative of its own; give it one with jax.custom_vjp, in "
        "which a Remote input becomes a Remote output"
    )
