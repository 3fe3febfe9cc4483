"""The entry points' keywords, as editors and type checkers see them."""

from typing import Literal, TypedDict

from jax import Array
from jax.typing import ArrayLike

from charm_jax._base.overlap import AxisName
from charm_jax.cluster.topology import Topology
from charm_jax.kernels.interface import Kernel
from charm_jax.layouts import Layout
from charm_jax.masks import Bias
from charm_jax.schedules import ScheduleLike
from charm_jax.sharding.meshes import AnyMesh

KernelName = Literal["xla", "pallas", "pallas_deterministic", "cudnn"]
Implementation = KernelName | Kernel | None
SegmentIds = ArrayLike | tuple[ArrayLike, ArrayLike]
WindowSize = int | tuple[int, int]


class CommonKeywords(TypedDict, total=False):
    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: WindowSize | None
    implementation: Implementation
    segment_ids: SegmentIds | None
    query_offset: ArrayLike
    logits_soft_cap: float | None
    alibi_slopes: ArrayLike | None
    sinks: ArrayLike | None
    mesh: AnyMesh | None
    axis_name: AxisName | None
    batch_axis_name: AxisName | None
    head_axis_name: AxisName | None
    schedule: ScheduleLike
    layout: Layout
    topology: Topology | None


class GlobalKeywords(CommonKeywords, total=False):
    """Those of `dot_product_attention`. Its overloads spell ``return_residual``, which decides the
    result's type."""

    dropout_rate: float
    dropout_rng: Array | None


class ShardKeywords(GlobalKeywords, total=False):
    """Those of `shard_attention`."""

    replicated_queries: bool | None
    replicated_keys: bool | None


class FlaxKeywords(CommonKeywords, total=False):
    """Those of `attention_fn`. The Flax module supplies the mask and the dropout."""

    bias: ArrayLike | Bias | None
