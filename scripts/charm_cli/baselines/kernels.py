"""Our attention kernels and their baselines on one device: which can run, and how to call each."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from charm_cli._base.flags import Shape
from charm_cli.baselines.attention_case import AttentionCase
from charm_cli.runtime import devices
from charm_cli.runtime.timing import Contender
from charm_jax import dot_product_attention
from charm_jax.kernels import table

MOST_SCORE_BYTES = 2**32  # jax.nn holds several whole score matrices.


def why_unavailable(name: str, shape: Shape, mesh: Mesh, decoding: bool = False) -> str | None:
    """Why the implementation ``name`` can't run this shape on these devices, or None if it can."""
    chip, queries = devices.chip(mesh), 1 if decoding else shape.length
    if name == "torch":
        if not devices.on_cpu(mesh) or shape.local_window_size or decoding:
            return "it is timed only on CPU, without a window, and not in decoding"
        return None if importlib.util.find_spec("torch") else "it is not installed"
    if (
        name == "jax.nn"
        and 4 * shape.batch * shape.heads * queries * shape.length > MOST_SCORE_BYTES
    ):
        return "it would need too much memory for its scores"
    if name == "cudnn":  # As JAX calls it, it takes more head sizes than our tiles of it do.
        return table.refusal(name, chip, table.sample_tile(shape.dtype))
    if name == "cudnn_tiles" and (shape.local_window_size or decoding):
        return "it takes no window, and no query_offset"
    if (kernel := name.removesuffix("_tiles")) in table.NAMES:
        return table.refusal(kernel, chip, table.sample_tile(shape.dtype, shape.head_dim, queries))
    return None


def contenders(name: str, case: AttentionCase) -> list[Contender]:
    """The forward and backward passes of the implementation ``name``, compiled and checked."""
    if name == "torch":
        return _torch(case)
    with precision(case.shape):
        attend = functools.partial(implementation(name, case.mesh), **case.options)
        return case.contenders(name, attend)


def implementation(name: str, mesh: Mesh) -> Callable[..., jax.Array]:
    if name == "cudnn":  # The baseline is cuDNN as JAX calls it, with nothing of ours around it.
        return functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    if name == "cudnn_tiles":
        return functools.partial(dot_product_attention, implementation="cudnn", mesh=mesh)
    if name in table.NAMES:
        return functools.partial(dot_product_attention, implementation=name, mesh=mesh)
    return functools.partial(jax.nn.dot_product_attention, implementation="xla")


def precision(shape: Shape) -> contextlib.AbstractContextManager[None]:
    """Asks for full precision in float32, where a GPU's default of TF32 would fail the check."""
    return jax.default_matmul_precision("highest" if shape.dtype == "float32" else None)


def _torch(case: AttentionCase) -> list[Contender]:
    import torch

    def tensor(x: jax.Array) -> torch.Tensor:
        heads_first = np.asarray(x, np.float32).swapaxes(1, 2).copy()
        return torch.from_numpy(heads_first).to(getattr(torch, case.shape.dtype))

    inputs, d_out = [tensor(x).requires_grad_() for x in case.inputs], tensor(case.cotangent)
    query, key, value = inputs

    def attend() -> torch.Tensor:
        causal, grouped = case.shape.is_causal, case.shape.heads != case.shape.kv_heads
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=causal, enable_gqa=grouped
        )

    out = attend()
    gradients = functools.partial(torch.autograd.grad, out, inputs, retain_graph=True)
    results = (out, *gradients(tensor(case.sparse_cotangent)))
    return case.checked(
        [
            Contender("torch", "forward", attend),
            Contender("torch", "backward", lambda: gradients(d_out)),
        ],
        [jnp.asarray(x.detach().float().numpy().swapaxes(1, 2)) for x in results],
    )
