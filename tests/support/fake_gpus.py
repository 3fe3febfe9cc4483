"""Devices that describe themselves as GPUs do, and a way to pass the CPU off as one of them."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from charm_jax._base import performance
from charm_jax.cluster import chips

CAPABILITIES = {
    "NVIDIA H100 80GB HBM3": "9.0",
    "NVIDIA H200": "9.0",
    "NVIDIA GH200 480GB": "9.0",
    "NVIDIA H800": "9.0",
    "NVIDIA Graphics Device": "9.0",
    "NVIDIA A100-SXM4-80GB": "8.0",
    "NVIDIA GeForce RTX 4080": "8.9",
    "NVIDIA B200": "10.0",
    "NVIDIA GeForce RTX 5090": "12.0",
    "Quadro RTX 4000": "7.5",
    "Tesla T4": "7.5",
    "Tesla V100-SXM2-16GB": "7.0",
    "AMD Instinct MI300X": "gfx942",
}


def device(name, memory=16e9):
    (kind,) = (kind for kind in CAPABILITIES if name in kind.replace("-", " ").split())
    return SimpleNamespace(
        platform="gpu",
        device_kind=kind,
        compute_capability=CAPABILITIES[kind],
        device_memory_bytes_limit=int(memory),
    )


def chip(name):
    with mock.patch.dict(chips._seen):
        return chips.describe(device(name))


@contextlib.contextmanager
def posing_as(name):
    """Every device is taken for that GPU, and no warning has been given yet."""
    posed = chip(name)
    with (
        mock.patch.object(chips, "describe", lambda device: posed),
        mock.patch.object(performance, "_told", set()),
    ):
        yield
