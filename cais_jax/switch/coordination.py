"""The timing of thread blocks, and CAIS's ways to align it. The emulation and simulator share it.

Devices start at different times and blocks vary in length, so the requests for one line spread out
and its entry stays long in the table. Thread blocks that have the same index and touch the same
address on every device are a *group*. Groups launch in one order everywhere, may synchronise before
they launch and before they send, and are throttled so that no device runs far ahead.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cais_jax.switch.settings import Switch

# The CAIS paper's system.
SMS = 66
LINK_RATE = 450e9
HOP_SECONDS = 250e-9
HEADER_BYTES = 16
# Assumed: a thread block's data is one 128 × 128 tile of bfloat16.
BLOCK_BYTES = 32 * 1024
# Assumed: the throttle lets a kernel have this many groups unfinished at one home.
WINDOW = 3
# Assumed: the time that a block's warps take to issue their requests, which no sync evens out.
ISSUE_SECONDS = 0.5e-6


@dataclasses.dataclass(frozen=True)
class Coordination:
    """Which of the mechanisms are on, and the seeded random timing that they have to align."""

    groups: bool
    launch_sync: bool
    access_sync: bool
    throttle: bool
    seed: int
    skew: float
    jitter: float

    @classmethod
    def of(cls, switch: Switch, has_groups: bool = True) -> "Coordination":
        asked = (switch.launch_sync, switch.access_sync, switch.throttle)
        groups = (switch.coordinated or any(asked)) if switch.groups is None else switch.groups
        groups = groups and has_groups
        on = [bool(groups and (switch.coordinated if flag is None else flag)) for flag in asked]
        return cls(bool(groups), on[0], on[1], on[2], switch.seed, switch.skew, switch.jitter)

    def start_delays(self, devices: int) -> np.ndarray:
        """``[devices]``: the seconds by which each device starts late."""
        return self._random(0, 0).uniform(0, self.skew, devices)

    def jitter_factors(self, devices: int, blocks: int, kernel: int) -> np.ndarray:
        """``[devices, blocks]``: each block's time over its nominal time."""
        return 1 + self._random(1, kernel).uniform(-self.jitter, self.jitter, (devices, blocks))

    def launch_order(self, devices: int, blocks: int, sms: int, kernel: int) -> np.ndarray:
        """``[devices, blocks]``: the order in which each device launches its thread blocks.

        With groups it is the grid's order. Without, each device shuffles every wave of ``sms``
        blocks.
        """
        order = np.broadcast_to(np.arange(blocks), (devices, blocks))
        if self.groups:
            return order
        return np.argsort(order // sms + self._random(2, kernel).random(order.shape), axis=1)

    def gates(self, homes: Sequence[int], devices: int, window: int) -> list[int | None]:
        """The throttle: for each block, the one that all devices must finish before it sends.

        That is the group ``window`` places before it at the same home, or None. ``homes`` has each
        block's home in the order of launch, with -1 for a block that is in no group.
        """
        gates: list[int | None] = [None] * len(homes)
        # With two devices a line has one remote user, so there is nobody to wait for.
        if self.throttle and devices > 2:
            earlier: dict[int, list[int]] = defaultdict(list)
            for block, home in enumerate(homes):
                if home >= 0 and len(earlier[home]) >= window:
                    gates[block] = earlier[home][-window]
                earlier[home].append(block)
        return gates

    def _random(self, purpose: int, kernel: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, purpose, kernel])


def window(switch: Switch, block_bytes: int, loads: bool, paired: bool, most: int = WINDOW) -> int:
    """How many of a kernel's groups may be unfinished at one home: those that fit in its tables.

    If a loading and a reducing kernel are ``paired``, each gets half, and loads the odd one.
    """
    room = switch.entries * switch.line_bytes * switch.switches // block_bytes
    share = (room + loads) // 2 if paired else room
    return max(1, min(most, share))


def release(last_arrival: float, hop: float) -> float:
    """When a sync ends: one round trip to the switch after the group's last member arrives."""
    return last_arrival + 2 * hop
