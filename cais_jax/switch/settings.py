"""The settings of the emulated and the simulated switch."""

import dataclasses

from cais_jax._base import fields
from cais_jax.switch.counters import Meter

MAX_ENTRIES = 1 << 24


@dataclasses.dataclass(frozen=True)
class Switch:
    """A CAIS switch: hardware that does not exist, emulated for study rather than speed.

    Hashable, so it can be a static argument. No setting changes a result beyond the order in which
    floats are added; they change the counters.

    Attributes:
        entries: Lines in the merging table of each port.
        coordinated: The default for ``groups``, ``launch_sync``, ``access_sync`` and ``throttle``.
        seed: Seeds the thread blocks' timing.
        line_bytes: The size of a request and of an entry. Longer lines emulate faster.
        switches: Each device has a port on this many; a hash of the address picks one.
        timeout: Seconds that an entry may idle before it is evicted.
        skew: Devices start a kernel up to this many seconds apart.
        jitter: A thread block takes up to this fraction more or less than its nominal time.
        groups: Blocks of the same index form a group, and launch in one order on every device.
            The next three act on groups, and are off without them.
        launch_sync: A group waits for all its members before it launches.
        access_sync: A group waits again before its first mergeable access.
        throttle: A device that runs ahead of the slowest holds its requests back.
        meter: Where the counters go. Without one, none are kept.
    """

    entries: int = 320
    coordinated: bool = True
    seed: int = 0
    _: dataclasses.KW_ONLY
    line_bytes: int = 128
    switches: int = 4
    timeout: float = 50e-6
    skew: float = 20e-6
    jitter: float = 0.1
    groups: bool | None = None
    launch_sync: bool | None = None
    access_sync: bool | None = None
    throttle: bool | None = None
    meter: Meter | None = None

    def __post_init__(self) -> None:
        fields.whole(self, "entries", 1, MAX_ENTRIES)
        fields.whole(self, "seed", 0)
        fields.whole(self, "line_bytes", 16, 1 << 20)
        fields.whole(self, "switches", 1, 64)
        fields.real(self, "timeout", 1e-9, 0.5, "seconds")
        fields.real(self, "skew", 0, 0.5, "seconds")
        fields.real(self, "jitter", 0, 0.9, "a fraction")
        fields.flag(self, "coordinated")
        for name in ("groups", "launch_sync", "access_sync", "throttle"):
            if getattr(self, name) is not None:
                fields.flag(self, name)
        if self.line_bytes % 16:
            raise ValueError(
                f"line_bytes={self.line_bytes} would split an element; use a multiple of 16"
            )
        if not isinstance(self.meter, Meter | None):
            raise TypeError(f"meter={self.meter!r} is not a meter; pass cais_jax.Meter() or None")
        for name in ("launch_sync", "access_sync", "throttle"):
            if getattr(self, name) and self.groups is False:
                raise ValueError(f"{name}=True acts on groups; drop it or groups=False")


def switch_or_default(switch: Switch | None) -> Switch:
    if not isinstance(switch, Switch | None):
        raise TypeError(f"switch={switch!r} is not a Switch; pass cais_jax.Switch(...) or None")
    return switch or Switch()
