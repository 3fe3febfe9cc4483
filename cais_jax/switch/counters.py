"""`Counters`, the merge units' statistics, and `Meter`, which collects them from compiled code."""

import dataclasses
import threading

import jax


@dataclasses.dataclass(frozen=True)
class Counters:
    """Totals over switch ports. ``dataclasses.asdict`` gives plain integers; ``+`` combines two.

    Attributes:
        requests: ``loads + reductions``.
        loads: ``ld.cais`` requests, one for each line and remote reader.
        reductions: ``red.cais`` requests, one for each line and remote contributor.
        merges: Requests that found their line's entry, and so cost its home nothing.
        evictions: Entries pushed out of a full table.
        timeouts: Entries dropped or sent home after idling.
        bypasses: Requests that went round a table whose oldest entry was waiting for data.
        home_reads: Lines read from their home device.
        home_writes: Sums, whole or partial, written to their home device.
        peak_entries: The most entries that any one table held at once.
        peak_bytes: The same in bytes.
        bytes_to_switch: Payload from devices: contributions, and lines read from home.
        bytes_from_switch: Payload to devices: answers to loads, and sums written home.
    """

    requests: int = 0
    loads: int = 0
    reductions: int = 0
    merges: int = 0
    evictions: int = 0
    timeouts: int = 0
    bypasses: int = 0
    home_reads: int = 0
    home_writes: int = 0
    peak_entries: int = 0
    peak_bytes: int = 0
    bytes_to_switch: int = 0
    bytes_from_switch: int = 0

    def __add__(self, other: "Counters") -> "Counters":
        theirs = vars(other)
        return Counters(
            **{
                name: max(mine, theirs[name]) if name.startswith("peak") else mine + theirs[name]
                for name, mine in vars(self).items()
            }
        )


class Meter:
    """Collects the counters of every operation whose `Switch` holds it.

    ::

        meter = cais_jax.Meter()
        switch = cais_jax.Switch(meter=meter)
        train_step(...)        # calls matmuls with mode="switch", switch=switch
        meter.read().merges

    Ports report through a host callback each time that they run, so nothing is threaded through
    the caller's functions: ``jit``, ``scan``, ``shard_map`` and the backward pass of ``grad`` are
    all counted, and so is the forward pass that ``jax.checkpoint`` repeats. With several
    processes, each counts the ports of its own devices.

    A meter compares by identity and is compiled into the program: keep one and `reset` it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._total = Counters()

    def read(self) -> Counters:
        """Waits for this thread's running programs, and returns the totals since `reset`."""
        jax.effects_barrier()
        return self._total

    def reset(self) -> Counters:
        """Starts again from zero, and returns what `read` would have."""
        jax.effects_barrier()
        with self._lock:
            total, self._total = self._total, Counters()
        return total

    def _add(self, counters: Counters) -> None:
        with self._lock:
            self._total += counters

    def __deepcopy__(self, memo: object) -> "Meter":
        # A copied model must go on reporting to the meter that its owner holds.
        return self
