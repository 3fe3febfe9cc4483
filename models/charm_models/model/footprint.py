"""Estimates a training step's memory on a device and on its host, without compiling it.

The state and what the layers save are counted exactly, from the model's own modules. What one
layer holds while it runs is XLA's to decide, so that part is a count of the arrays that compiled
steps have at their peak, rounded up. A new kind of sub-layer is counted by its projections; if it
holds more than they give, add that to `Footprint._working_bytes`.
"""

import copy
import dataclasses
import functools
import math
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
from flax import nnx

import charm_jax
from charm_models.model.config import ModelConfig
from charm_models.model.cross_entropy import LOGITS_AT_ONCE
from charm_models.model.layers import tiling
from charm_models.model.layers.attention import Attention
from charm_models.model.layers.linear_attention import LinearAttention
from charm_models.model.layers.mlp import MLP
from charm_models.model.layers.projections import ColumnParallel, Projection
from charm_models.model.lora import trainable_params
from charm_models.parallel import remat
from charm_models.parallel.capacity import Memory
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.params import is_variable, param_spec, partition_spec
from charm_models.parallel.remat import RematPolicy
from charm_models.parallel.tensor import TENSOR_AXES, local_size

FLOAT32 = 4
# How many arrays of each size are alive at the peak of one layer's backward pass.
STREAMS = 6  # Like the residual stream.
PER_PROJECTION = 2.5  # Like the result of each of a sub-layer's column-parallel matmuls.
PER_LINEAR_PROJECTION = 8  # The same in linear attention, with its convolution and chunks' states.
# And at the loss's peak.
LOSS_STREAMS, BYTES_PER_LOGIT = 4, 10


class Model(Protocol):
    """What is needed of a `GPT`. Its weights may be shapes, or one device's shards."""

    config: ModelConfig
    parallel: Parallelism


class Footprint:
    """The memory of one model's training step.

    Args:
        rows, length: The shape of one microbatch, over all the devices.
        optimizer_bytes: The optimiser's state on a device. By default, Adam's two moments.
    """

    def __init__(
        self,
        model: Model,
        rows: int,
        length: int,
        accumulate: int = 1,
        optimizer_bytes: int | None = None,
    ) -> None:
        self.config, self.parallel = config, parallel = model.config, model.parallel
        self.rows, self.length = rows, length
        self._local_rows = -(-rows // parallel.size("data"))
        self._itemsize = jnp.dtype(parallel.dtype).itemsize
        self._stream = config.width * self._itemsize  # A token's bytes in the residual stream.
        weights, trained = (_local_bytes(x, parallel) for x in (model, trainable_params(model)))
        moments = 2 * trained if optimizer_bytes is None else optimizer_bytes
        gradients = trained * min(accumulate, 2)  # A microbatch's, and their sum.
        self._state = weights + moments + gradients
        # Attention, the MLP and the like, each with the number of layers that have it.
        self._sublayers = [
            (module, projections[0].kernel.shape[0])
            for _, module in nnx.iter_modules(cast(nnx.Module, model))
            if (projections := _projections(module))
        ]
        self._matrices = sum(
            layers * self._itemsize * self._elements(each)
            for module, layers in self._sublayers
            for each in _projections(module)
        )
        self._attention_bytes = functools.cache(self._planned_attention_bytes)

    def under(self, policy: RematPolicy, length: int | None = None, scale: int = 1) -> Memory:
        """The step's peak under a policy; or that at another ``length``, or with ``scale`` times
        the devices along ``seq``."""
        shards = scale * self.parallel.size("seq", "tensor")
        tokens = -(-self._local_rows * (length or self.length) // shards)
        saved = tokens * self._saved_bytes(policy) + self._matrices * (policy.saved is None)
        peak = max(self._layer_peak(policy, tokens), self._loss_peak(tokens))
        device = self._state / scale + peak + saved * (not policy.offload)
        return Memory(int(device), saved * policy.offload)

    def with_leanest_schedule(self) -> "Footprint":
        """The same step, where ``schedule="auto"`` takes the plan that needs the least memory."""
        parallel, lean = self.parallel, copy.copy(self)
        if parallel.schedule == "auto" and parallel.topology is not None:
            topology = dataclasses.replace(parallel.topology, memory_limit=1)
            lean.parallel = dataclasses.replace(parallel, topology=topology)
            lean._attention_bytes = functools.cache(lean._planned_attention_bytes)
        return lean

    def _saved_bytes(self, policy: RematPolicy) -> int:
        """What all the layers keep for each token that the device holds. Saving everything is
        counted as the least that it can be."""
        config, names = self.config, policy.saved or (*remat.ATTENTION, remat.MATMUL)
        saved = config.layers * self._stream
        heads = self._local("heads") * self.parallel.size("tensor")
        for module, layers in self._sublayers:
            if remat.ATTENTION[0] in names and isinstance(module, Attention):
                saved += layers * heads * (config.head_dim * self._itemsize + FLOAT32)
            if remat.MATMUL in names:
                saved += layers * (self._projected_bytes(module) + self._stream)
        if remat.MATMUL in names and not config.features.post_norms:
            saved -= config.layers * self._stream  # No norm reads the last sub-layer's result.
        return saved

    def _layer_peak(self, policy: RematPolicy, tokens: int) -> float:
        # Groups of heads keep a sum. Over `tensor`, the stream and its gradient are gathered.
        streams = STREAMS + policy.group_heads + 2 * (self.parallel.size("tensor") - 1)
        # The gathered weights, and their gradients before and after those are summed.
        weights = self._matrices / self.config.layers * (1 + 2 * FLOAT32 / self._itemsize)
        working = (self._working_bytes(module, policy, tokens) for module, _ in self._sublayers)
        return weights + tokens * streams * self._stream + max(working, default=0)

    def _working_bytes(self, module: nnx.Module, policy: RematPolicy, tokens: int) -> float:
        """What one sub-layer holds at the peak of its backward pass."""
        projected = self._projected_bytes(module)
        if isinstance(module, Attention):
            groups = tiling.head_groups(self.config, self.parallel) if policy.group_heads else 1
            return tokens * (projected / groups + self._attention_bytes(groups))
        if isinstance(module, LinearAttention):
            groups = tiling.head_groups(self.config, self.parallel, module.KEY_HEADS)
            return tokens * PER_LINEAR_PROJECTION * projected / groups**policy.group_heads
        if isinstance(module, MLP) and policy.tile_mlp:
            tokens = min(tokens // tiling.FEWEST_TILES, tiling.HIDDEN_AT_ONCE // self.config.hidden)
        return tokens * PER_PROJECTION * projected

    def _loss_peak(self, tokens: int) -> float:
        config = self.config
        per_weight = self._itemsize + FLOAT32 * (not config.lora_rank)  # With its gradient.
        table = config.vocab_size * config.width * per_weight
        logits = BYTES_PER_LOGIT * min(LOGITS_AT_ONCE, tokens * config.vocab_size)
        return table + logits + tokens * LOSS_STREAMS * self._stream

    def _planned_attention_bytes(self, groups: int) -> float:
        """The planner's peak for one group of heads, for each token that the device holds."""
        config = tiling.one_head_group(self.config, self.parallel, groups)
        parallel, length = self.parallel, self.parallel.padded_length(self.length)
        peak = charm_jax.estimate(
            parallel.schedule,
            parallel.topology or charm_jax.Topology(1),
            devices=parallel.size("seq"),
            batch=self._local_rows,
            length=length,
            heads=local_size(config, parallel, "heads"),
            kv_heads=local_size(config, parallel, "kv_heads"),
            head_dim=config.head_dim,
            dtype=parallel.dtype,
            is_causal=True,
            layout=parallel.layout,
        ).peak_bytes
        return peak * parallel.size("seq", "tensor") / (self._local_rows * length)

    def _projected_bytes(self, module: nnx.Module) -> int:
        """What a sub-layer's column-parallel matmuls give, for each token that the device holds."""
        columns = (each for each in _projections(module) if isinstance(each, ColumnParallel))
        units = sum(map(self._elements, columns)) // self.config.width
        return units * self.parallel.size("tensor") * self._itemsize

    def _elements(self, projection: Projection) -> int:
        """The size of its matrix, as one device multiplies by it."""
        spec = param_spec(projection.kernel)
        assert spec is not None
        return math.prod(map(self._local, spec.axes))

    def _local(self, axis: str) -> int:
        if axis in TENSOR_AXES:
            return local_size(self.config, self.parallel, axis)
        return getattr(self.config, axis)


def _projections(module: nnx.Module) -> list[Projection]:
    return [child for _, child in nnx.iter_children(module) if isinstance(child, Projection)]


def _local_bytes(tree: object, parallel: Parallelism) -> int:
    """The size of one device's shards of these weights."""
    are_shards = bool(jax.sharding.get_abstract_mesh().manual_axes)

    def size(weight: Any) -> int:
        axes = () if are_shards else jax.tree.leaves(tuple(partition_spec(weight)))
        whole = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(weight))
        return whole // parallel.size(*axes)

    return sum(map(size, jax.tree.leaves(tree, is_variable)))
