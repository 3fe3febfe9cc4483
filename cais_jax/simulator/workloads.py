"""Transformer layers by their dimensions, and the work in each phase."""

import dataclasses
from typing import Literal, NamedTuple

from cais_jax._base import fields

ELEMENT_BYTES = 2
MAX_DIMENSION = 1 << 24
SUBLAYERS = ("L1", "L2", "L3", "L4")
Phase = Literal["training", "prefill", "inference", "L1", "L2", "L3", "L4"]
PHASES = {"training": SUBLAYERS, "prefill": SUBLAYERS[:2], **{name: (name,) for name in SUBLAYERS}}


@dataclasses.dataclass(frozen=True)
class Workload:
    """``layers`` bfloat16 transformer layers with causal attention, on ``batch × length`` tokens.

    ``kv_heads`` is for grouped-query attention, and ``gated`` doubles the FFN's first GEMM.
    """

    hidden: int
    ffn: int
    heads: int
    length: int
    batch: int
    _: dataclasses.KW_ONLY
    layers: int = 1
    kv_heads: int | None = None
    gated: bool = False

    def __post_init__(self) -> None:
        for name in ("hidden", "ffn", "heads", "length", "batch", "layers"):
            fields.whole(self, name, 1, MAX_DIMENSION)
        if self.kv_heads is not None:
            fields.whole(self, "kv_heads", 1, MAX_DIMENSION)
        fields.flag(self, "gated")
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"kv_heads={self.kv_heads} must divide heads={self.heads}")

    @property
    def tokens(self) -> int:
        return self.batch * self.length


WorkloadName = Literal["mega-gpt-4b", "mega-gpt-8b", "llama-7b"]
WORKLOADS = {
    "mega-gpt-4b": Workload(2048, 8192, 24, 1024, 16),
    "mega-gpt-8b": Workload(3072, 12288, 32, 1024, 12),
    "llama-7b": Workload(4096, 11264, 32, 3072, 3),
}


class Widths(NamedTuple):
    """A sub-layer's two GEMMs, over all GPUs: ``[inner, hidden]`` and then ``[hidden, outer]``."""

    inner: float
    outer: float


def widths(workload: Workload, sublayer: str) -> Widths:
    qkv = workload.hidden * (1 + 2 * (workload.kv_heads or workload.heads) / workload.heads)
    up = workload.ffn * (2 if workload.gated else 1)
    return {
        "L1": Widths(workload.hidden, up),
        "L2": Widths(workload.ffn, qkv),
        "L3": Widths(up, workload.hidden),
        "L4": Widths(qkv, workload.ffn),
    }[sublayer]


def local_flops(workload: Workload, phase: str, gpus: int) -> dict[str, float]:
    """The kernels of a layer that communicate nothing, on the busiest GPU."""
    if phase in SUBLAYERS:
        return {}
    share = -(-workload.heads // gpus) / workload.heads
    attention = 2 * workload.tokens * workload.length * workload.hidden * share
    if phase == "prefill":
        return {"attention": attention}
    columns = [*widths(workload, "L1"), *widths(workload, "L2")]
    return {
        "attention": attention,
        "attention backward": 2.5 * attention,
        **{
            f"{name} weight gradient": 2 * workload.tokens * workload.hidden * width / gpus
            for name, width in zip(("output", "FFN-1", "FFN-2", "QKV"), columns, strict=True)
        },
    }
