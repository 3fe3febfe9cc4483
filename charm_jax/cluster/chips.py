"""What a device is, as far as choosing a kernel and planning need to know."""

import contextlib
from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class Chip:
    # "cuda", "rocm", "cpu" or "tpu"; "gpu" where nothing but its name can be seen.
    platform: str
    kind: str
    capability: tuple[int, int] | None = None  # NVIDIA's compute capability.
    memory: int | None = None  # Bytes.

    @property
    def is_gpu(self) -> bool:
        return self.platform in ("cuda", "rocm", "gpu")

    def __str__(self) -> str:
        if self.capability is None:
            return self.kind
        return "{} (compute capability {}.{})".format(self.kind, *self.capability)


A100 = Chip("cuda", "NVIDIA A100-SXM4-80GB", (8, 0), 85_100_068_864)
L20 = Chip("cuda", "NVIDIA L20", (8, 9), 48_000_000_000)
H100 = Chip("cuda", "NVIDIA H100 80GB HBM3", (9, 0), 84_942_979_072)
H200 = Chip("cuda", "NVIDIA H200 141GB HBM3e", (9, 0), 151_397_597_184)
B200 = Chip("cuda", "NVIDIA B200", (10, 0), 191_502_876_672)
GB200 = Chip("cuda", "NVIDIA GB200", (10, 0), 197_897_617_408)
JAX_MEMORY_SHARE = 0.75  # What JAX takes of a GPU's memory by default.

# Under `jit` a device shows only its kind, so the GPUs seen outside it are remembered.
_seen: dict[str, Chip] = {chip.kind: chip for chip in (A100, L20, H100, H200, B200, GB200)}


def describe(device: Any) -> Chip:
    """The chip of a device, or of the abstract device that stands for one under ``jit``.

    Every choice that depends on the hardware starts here.
    """
    kind = device.device_kind
    if device.platform not in ("gpu", "cuda", "rocm"):
        return Chip(device.platform, kind)
    if not hasattr(device, "compute_capability"):
        device = _local(kind)
        if not hasattr(device, "compute_capability"):
            return _seen.get(kind, Chip("gpu", kind))
    major, _, minor = str(device.compute_capability).partition(".")
    if major.isdecimal() and minor.isdecimal():
        _seen[kind] = Chip("cuda", kind, (int(major), int(minor)), _memory(device))
    else:  # AMD's read like "gfx942".
        _seen[kind] = Chip(
            "rocm" if major.startswith("gfx") else "gpu", kind, None, _memory(device)
        )
    return _seen[kind]


def default_device() -> Any:
    """Where a call runs if nothing else places it."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def _local(kind: str) -> Any:
    with contextlib.suppress(RuntimeError):  # This machine may have no GPU.
        return next((d for d in jax.local_devices(backend="gpu") if d.device_kind == kind), None)
    return None


def _memory(device: Any) -> int | None:
    if stated := getattr(device, "device_memory_bytes_limit", 0):
        return int(stated)
    # Only a process's own devices report their use. Rounded, so that all the processes agree.
    local = _local(device.device_kind)
    limit = ((local and local.memory_stats()) or {}).get("bytes_limit")
    return round(limit / JAX_MEMORY_SHARE / 2**30) * 2**30 if limit else None
