"""Random inputs of the gated delta rule, its implementations, and a check of their results."""

import functools
import importlib.util
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P
from jax.sharding import Mesh, NamedSharding

from charm_cli._base.flags import Shape
from charm_cli.baselines.attention_case import check_error
from charm_cli.runtime import devices, timing
from charm_cli.runtime.timing import Contender
from charm_jax import linear_attention, positions, reference
from charm_jax.linear.kernels import table

CONTENDERS = "torch", "xla", "pallas"
INPUTS = "query", "key", "value", "log_decay", "beta"
CHECKED_CHANNELS = 4


def why_unavailable(name: str, shape: Shape, mesh: Mesh) -> str | None:
    """Why the implementation ``name`` can't run this shape on these devices, or None if it can."""
    if name == "torch":
        if not devices.on_cpu(mesh) or mesh.size > 1:
            return "it is timed only on one CPU device, as with --mesh seq=1"
        missing = [x for x in ("torch", "transformers") if not importlib.util.find_spec(x)]
        return f"{missing[0]} is not installed" if missing else None
    if name == "pallas":
        return table.refusal(devices.chip(mesh), shape.head_dim, shape.dtype)
    return None


class LinearCase:
    """Random inputs of one call, with a decay for each head, and the reference's results.

    ``shape.heads`` counts the value heads. The float64 recurrence runs on a sample: a few value
    channels of the last example's last head. A state's columns never mix, and ``sparse_cotangent``
    is zero outside the sample, so the reference's gradients are still exact.
    """

    def __init__(self, shape: Shape, mesh: Mesh) -> None:
        self.shape, self.mesh = shape, mesh
        batch, length, heads, key_heads, size = shape[:5]

        def draw() -> list[Array]:
            seeds = iter(jax.random.split(jax.random.key(0), 6))
            query, key, value, d_out = (
                jax.random.normal(next(seeds), (batch, length, n, size))
                for n in (key_heads, key_heads, heads, heads)
            )
            query, key = (x / jnp.linalg.norm(x, axis=3, keepdims=True) for x in (query, key))
            sample = jnp.zeros((batch, 1, heads, size)).at[-1, :, -1, :CHECKED_CHANNELS].set(1)
            wide = [x.astype(shape.dtype) for x in (d_out, sample * d_out, query, key, value)]
            # Weak decays, so that a state reaches the next device.
            decay, beta = (jax.random.uniform(next(seeds), value.shape[:3]) for _ in range(2))
            return [*wide, -0.01 * decay, beta]

        def sharding(n: int) -> NamedSharding:
            fits = zip((batch, length, n), mesh.shape.items(), strict=True)
            return NamedSharding(mesh, P(*(None if x % size else axis for x, (axis, size) in fits)))

        counts = heads, heads, key_heads, key_heads, heads, heads, heads
        drawn = jax.jit(draw, out_shardings=list(map(sharding, counts)))()
        self.cotangent, self.sparse_cotangent, *self.inputs = drawn
        self._to_host = jax.jit(_sample, out_shardings=NamedSharding(mesh, P()))
        d_out, *inputs = self._in_natural_order([self.cotangent, *self.inputs])
        self.expected = reference.linear_attention(*inputs, d_out=d_out)

    def error(self, results: Sequence[Array]) -> float:
        """The worst error of an output, and of its gradients for ``sparse_cotangent``."""
        found = zip(self._in_natural_order(results), ("out", *INPUTS), strict=True)
        return max(reference.error(x, self.expected[name]) for x, name in found)

    def contenders(self, name: str) -> list[Contender]:
        """The forward and backward passes of the implementation ``name``, compiled and checked."""
        *passes, results = self._torch() if name == "torch" else self._ours(name)
        error = self.error(results)
        check_error(name, error, self.shape.dtype)
        for each in passes:
            each.stats["error"] = error
        return passes

    def _ours(self, name: str) -> tuple[Contender, Contender, Sequence[Array]]:
        call = functools.partial(
            linear_attention,
            implementation=name,
            layout=self.shape.layout,
            mesh=self.mesh,
            batch_axis_name="data",
            head_axis_name="tensor",
        )
        # In float32, a GPU's default of TF32 would fail the check.
        with jax.default_matmul_precision("highest" if self.shape.dtype == "float32" else None):
            forward, backward, results = timing.passes(name, call, self.inputs, self.cotangent)
        return forward, backward, results(self.sparse_cotangent)

    def _torch(self) -> tuple[Contender, Contender, Sequence[Array]]:
        """The chunked form that ``transformers`` runs for Qwen3.5 without a GPU kernel."""
        import torch
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

        def tensor(x: Array) -> torch.Tensor:
            return torch.from_numpy(np.array(x, np.float32)).to(getattr(torch, x.dtype.name))

        inputs, d_out = [tensor(x).requires_grad_() for x in self.inputs], tensor(self.cotangent)

        def call() -> torch.Tensor:
            return torch_chunk_gated_delta_rule(*inputs)[0]

        out = call()
        gradients = functools.partial(torch.autograd.grad, out, inputs, retain_graph=True)
        results = out, *gradients(tensor(self.sparse_cotangent))
        return (
            Contender("torch", "forward", call),
            Contender("torch", "backward", lambda: gradients(d_out)),
            [jnp.asarray(x.detach().float().numpy()) for x in results],
        )

    def _in_natural_order(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        order = positions(self.shape.length, self.shape.layout, self.mesh.shape["seq"]).argsort()
        return [np.asarray(x)[:, order] for x in self._to_host(*arrays)]


def _sample(out: Array, query: Array, key: Array, value: Array, *gates: Array) -> list[Array]:
    """The checked part of an output and of the inputs, or of their gradients."""
    out, value = (x[..., :CHECKED_CHANNELS] for x in (out, value))
    return [x[-1:, :, -1:] for x in (out, query, key, value, *gates)]
