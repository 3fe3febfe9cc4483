"""The merge units of one device's switch ports, as a Pallas kernel that carries the real data.

Each iteration of its loop handles one event by a row of `rules.RULES`. The loop's body has no
branches, and writes a buffer before reading it back, since XLA would otherwise copy the buffer in
every iteration.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, lax
from jax.experimental import pallas as pl

from cais_jax._base.dtypes import accumulator
from cais_jax.switch import rules
from cais_jax.switch.arrivals import Region
from cais_jax.switch.rules import RULES, Event, State

NEVER = np.iinfo(np.int32).max


class EntryFields(NamedTuple):
    """The fields of an entry besides its data."""

    state: Array
    key: Array  # 2 * address + (0 for loads, 1 for reductions); -1 when free.
    count_: Array
    used: Array  # The number of its last request; -1 when free, so that free entries go first.
    due: Array  # When its data returns, or when it times out.


# The fields of a free entry, and of the bypass path.
EMPTY = (int(State.FREE), -1, 0, -1, NEVER)
BYPASS = (int(State.BLOCKED), *EMPTY[1:])
# The next request, the end of the switch's requests, the entries held, and the most ever held.
_Progress = tuple[Array, Array, Array, Array]


class LoadRefs(NamedTuple):
    memory: Ref  # [lines, width], at the home device
    cache: Ref  # [entries + 1, width]
    waiting: Ref  # [entries + 1, devices]
    answers: Ref  # [lines, devices, width]


class ReductionRefs(NamedTuple):
    terms: Ref  # [devices, terms, width], as the requests carry them
    sums: Ref  # [entries + 1, width]
    memory: Ref  # [lines, width], at the home device


class Served(NamedTuple):
    """What the merge units produced.

    Attributes:
        sums: For each reduced array, ``[lines, width]``.
        answers: For each loaded array, ``[lines, devices, width]``: what each device received.
        fired: How often each rule fired.
        peak: The most entries that any one table held.
    """

    sums: dict[Region, Array]
    answers: dict[Region, Array]
    fired: Array
    peak: Array


class _NextEvent(NamedTuple):
    """An event, and the entry that it acts on. The entry after the last is the bypass path."""

    event: Array
    slot: Array
    entry: EntryFields
    time: Array


@dataclasses.dataclass(frozen=True)
class MergeKernel:
    """Serves the sorted requests of one home, with a table of ``entries`` for each switch.

    ``timeout`` is in the unit of the requests' times.
    """

    devices: int
    entries: int
    timeout: int

    def __call__(
        self, queue: Array, ends: Array, terms: dict[Region, Array], memory: dict[Region, Array]
    ) -> Served:
        """``terms`` has every device's lines to reduce, and ``memory`` the lines to load.

        Requests for any other address take their place in the table, but carry no data.
        """
        slots, shape = self.entries + 1, jax.ShapeDtypeStruct
        inputs = {"queue": queue, "ends": ends, "rules": _rule_table()}
        outputs: dict[str, Any] = {
            "table": shape((len(EMPTY), slots), jnp.int32),
            "fired": shape((len(RULES),), jnp.int32),
            "peak": shape((1,), jnp.int32),
            "reductions": {
                (start, stop): [
                    shape((lines, x.shape[2]), accumulator(x.dtype))
                    for lines in (slots, stop - start)
                ]
                for (start, stop), x in terms.items()
            },
            "loads": {
                region: [
                    shape((slots, x.shape[1]), x.dtype),
                    shape((slots, self.devices), jnp.int32),
                    shape((len(x), self.devices, x.shape[1]), x.dtype),
                ]
                for region, x in memory.items()
            },
        }
        call = pl.pallas_call(self._kernel, outputs, interpret=True, name="merge_unit")
        out = call(inputs, terms, memory)
        sums, answers = ({k: v[-1] for k, v in out[s].items()} for s in ("reductions", "loads"))
        return Served(sums, answers, out["fired"], out["peak"][0])

    def _kernel(
        self,
        inputs: dict[str, Ref],
        terms: dict[Region, Ref],
        memory: dict[Region, Ref],
        outputs: dict[str, Any],
    ) -> None:
        for ref in jax.tree.leaves(outputs):
            ref[...] = jnp.zeros(ref.shape, ref.dtype)
        table, fired = outputs["table"], outputs["fired"]
        table[...] = jnp.stack([jnp.full(table.shape[1], value, jnp.int32) for value in EMPTY])
        loads = {k[0]: LoadRefs(memory[k], *refs) for k, refs in outputs["loads"].items()}
        reductions = {k[0]: ReductionRefs(terms[k], *v) for k, v in outputs["reductions"].items()}
        queue, ends = inputs["queue"], inputs["ends"]

        def handle_event(carry: _Progress) -> _Progress:
            position, end, held, peak = carry
            row = queue[jnp.minimum(position, len(queue) - 1)]
            time, event, source, address, returns, term = row
            key = 2 * address + event
            now = self._next_event(table[...], jnp.where(position < end, time, NEVER), event, key)
            is_request = now.event <= Event.REDUCE
            key = jnp.where(is_request, key, now.entry.key)
            count = now.entry.count_ + is_request.astype(jnp.int32)
            last = (count >= self.devices - 1).astype(jnp.int32)
            number, becomes, fetch, answer, write = inputs["rules"][
                now.event, now.entry.state, last
            ]
            waits_until = jnp.where(fetch != 0, returns, now.entry.due)
            entry = EntryFields(
                state=becomes,
                key=key,
                count_=count,
                used=jnp.where(is_request, position, now.entry.used),
                due=jnp.where(becomes == State.LOAD_WAIT, waits_until, now.time + self.timeout),
            )
            table[:, now.slot] = jnp.where(
                becomes == State.FREE, jnp.stack([jnp.int32(x) for x in EMPTY]), jnp.stack(entry)
            )
            fired[number] += 1
            for start, loaded in loads.items():
                _move_loads(loaded, now, source, key // 2 - start, answer != 0)
            for start, reduced in reductions.items():
                _move_reductions(reduced, now, (source, term), key // 2 - start, write != 0)
            held += (becomes != State.FREE).astype(jnp.int32) - (now.entry.key >= 0).astype(
                jnp.int32
            )
            return position + is_request.astype(jnp.int32), end, held, jnp.maximum(peak, held)

        def serve_switch(switch: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            # Timeouts empty the table after the last request, which leaves it for the next switch.
            position, _, _, peak = lax.while_loop(
                lambda carry: (carry[0] < carry[1]) | (carry[2] > 0),
                handle_event,
                (carry[0], ends[switch], jnp.int32(0), carry[1]),
            )
            return position, peak

        outputs["peak"][0] = lax.fori_loop(0, len(ends), serve_switch, (jnp.int32(0),) * 2)[1]

    def _next_event(self, table: Array, time: Array, event: Array, key: Array) -> _NextEvent:
        """Picks the next event, given that the next request is for ``key`` at ``time``.

        Returning data or a timeout that is due comes first, then an eviction if the table is full,
        and then the request itself.
        """
        entries = EntryFields(*table[:, : self.entries])
        soonest = lax.argmin(entries.due, 0, jnp.int32)
        # One search finds the line's own entry, else a free one, else the least recently used.
        found = lax.argmin(jnp.where(entries.key == key, -2, entries.used), 0, jnp.int32)
        is_due = entries.due[soonest] <= jnp.minimum(time, NEVER - 1)
        slot = jnp.where(is_due, soonest, found)
        entry = EntryFields(*table[:, slot])
        waits = entry.state == State.LOAD_WAIT
        full = ~is_due & (entry.state != State.FREE) & (entry.key != key)
        event = jnp.where(full & ~waits, Event.EVICT, event)
        event = jnp.where(is_due, jnp.where(waits, Event.DATA, Event.TIMEOUT), event)
        blocked = full & waits
        return _NextEvent(
            event,
            jnp.where(blocked, self.entries, slot),
            EntryFields(*(jnp.where(blocked, a, b) for a, b in zip(BYPASS, entry, strict=True))),
            jnp.where(is_due, entry.due, time),
        )


def _move_loads(refs: LoadRefs, now: _NextEvent, source: Array, line: Array, answer: Array) -> None:
    line, inside = _within(refs.memory, line)
    arrives = (now.event == Event.DATA) | (now.entry.state == State.BLOCKED)
    refs.cache[now.slot] = jnp.where(arrives, refs.memory[line], refs.cache[now.slot])
    asks = (now.event == Event.LOAD) & (lax.iota(jnp.int32, refs.waiting.shape[1]) == source)
    still_waiting = (now.entry.state == State.LOAD_WAIT) & (refs.waiting[now.slot] != 0)
    refs.waiting[now.slot] = (asks | still_waiting).astype(jnp.int32)
    served = answer & inside & (refs.waiting[now.slot] != 0)
    refs.answers[line] = jnp.where(served[:, None], refs.cache[now.slot], refs.answers[line])


def _move_reductions(
    refs: ReductionRefs, now: _NextEvent, sent: tuple[Array, Array], line: Array, write: Array
) -> None:
    line, inside = _within(refs.memory, line)
    source, place = sent[0], jnp.minimum(sent[1], refs.terms.shape[1] - 1)
    so_far = jnp.where(now.entry.state == State.REDUCTION, refs.sums[now.slot], 0)
    term = jnp.where(now.event == Event.REDUCE, refs.terms[source, place], 0)
    refs.sums[now.slot] = so_far + term.astype(so_far.dtype)
    refs.memory[line] += jnp.where(write & inside, refs.sums[now.slot], 0)


def _within(memory: Ref, line: Array) -> tuple[Array, Array]:
    """Clips ``line`` into ``memory``, and says whether it was inside already."""
    nearest = jnp.clip(line, 0, len(memory) - 1)
    return nearest, nearest == line


def _rule_table() -> np.ndarray:
    """``[event, state, last]`` gives the rule's number, its next state and its three actions."""
    rows = [(i, r.becomes, r.fetch, r.answer, r.write) for i, r in enumerate(RULES)]
    return np.array(rows, np.int32)[rules.rule_numbers()]
