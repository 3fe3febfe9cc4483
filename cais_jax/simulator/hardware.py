"""The simulated GPUs and links. The switch's own settings are in `Switch`."""

import dataclasses
from typing import Any, Literal

from cais_jax._base import fields
from cais_jax.switch import coordination


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """By default the CAIS paper's system: half an H100, with a whole one's links.

    Attributes:
        link_rate: Bytes a second each way for each GPU, headers included.
        hop_seconds: The latency between a GPU and a switch.
        header_bytes: Added to each line. A load's request is a header alone.
        sms: SMs in a GPU.
        sm_flops: One SM's peak bfloat16 rate.
        gemm_efficiency: The share of that peak which a thread block reaches.
        memory_rate: Bytes a second for each GPU, for norms, GEMMs and decoding's attention.
        resident_blocks: Blocks that an SM holds at once; one computes while the others wait.
        launch_seconds: The gap between two kernels.
        collective_sms: SMs that a software collective takes while it overlaps a GEMM.
        block_bytes: The activations that one thread block produces or consumes.
        issue_seconds: The time that a block takes to issue mergeable requests, after its syncs.
        throttle_window: The most groups of a kernel that may be unfinished at one home.
        nvls_pieces: The blocks' worth that an NVLS reduction pulls at once, over all GPUs.
        reuse: The column tiles of a GEMM that share one ``ld.cais`` of a remote line, through a
            cache or a multicast. By default all do, so that a GPU loads each line once.
    """

    link_rate: float = coordination.LINK_RATE
    hop_seconds: float = coordination.HOP_SECONDS
    header_bytes: int = coordination.HEADER_BYTES
    sms: int = coordination.SMS
    sm_flops: float = 989e12 / 132
    gemm_efficiency: float = 0.7
    memory_rate: float = 3.35e12 / 2
    resident_blocks: int = 2
    launch_seconds: float = 3e-6
    collective_sms: int = 8
    block_bytes: int = coordination.BLOCK_BYTES
    issue_seconds: float = coordination.ISSUE_SECONDS
    throttle_window: int = coordination.WINDOW
    nvls_pieces: int = 64
    reuse: int | None = None

    @classmethod
    def preset(cls, name: Literal["paper", "h100"], **changes: Any) -> "Hardware":
        """The paper's stated machine, or whole H100s with their links' measured rate."""
        if name not in PRESETS:
            raise ValueError(f"unknown hardware {name!r}; use one of {', '.join(PRESETS)}")
        return cls(**PRESETS[name] | changes)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            least, most = _LIMITS[field.name]
            if field.type is float:
                fields.real(self, field.name, least, most)
            elif field.type is int or getattr(self, field.name) is not None:
                fields.whole(self, field.name, int(least), int(most))
        if self.collective_sms >= self.sms:
            raise ValueError(
                f"collective_sms={self.collective_sms} leaves none of {self.sms} SMs to compute; "
                f"use at most {self.sms - 1}"
            )

    @property
    def block_flops(self) -> float:
        return self.sm_flops * self.gemm_efficiency


def hardware_or_default(hardware: Hardware | None) -> Hardware:
    if not isinstance(hardware, Hardware | None):
        raise TypeError(f"hardware={hardware!r} must be a cais_jax.Hardware or None")
    return hardware or Hardware()


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    # Zhang et al. (arXiv 2611.05906) give 365.1 GB/s inside an H100 node; headers come on top.
    "h100": {"sms": 132, "memory_rate": 3.35e12, "link_rate": 365.1e9 * (128 + 16) / 128},
}
_LIMITS = {
    "link_rate": (1e6, 1e15),
    "hop_seconds": (1e-9, 1e-3),
    "header_bytes": (0, 1024),
    "sms": (1, 1024),
    "sm_flops": (1e6, 1e18),
    "gemm_efficiency": (0.01, 1),
    "memory_rate": (1e6, 1e18),
    "resident_blocks": (1, 32),
    "launch_seconds": (0, 1),
    "collective_sms": (0, 1023),
    "block_bytes": (1024, 1 << 20),
    "issue_seconds": (0, 1),
    "throttle_window": (1, 1024),
    "nvls_pieces": (1, 1 << 20),
    "reuse": (1, 1 << 20),
}
