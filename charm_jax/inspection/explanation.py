"""`explain`: finds each call of an operator in a traced program."""

from collections.abc import Callable

import jax

from charm_jax._base import marker
from charm_jax.attention.per_shard import CallRecord
from charm_jax.inspection import attention_record, linear_record
from charm_jax.inspection.attention_record import Record
from charm_jax.inspection.linear_record import LinearRecord


class Explanation(tuple[Record | LinearRecord, ...]):
    """The records of `explain`: a tuple that prints as a report."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self)) or "no attention call"


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Traces ``fn`` as ``jax.jit`` would, and gives a printable record for each call of attention,
    linear attention included.

    Nothing is compiled or run, so arguments may be ``jax.ShapeDtypeStruct``s.
    """
    if not callable(fn):
        raise ValueError(f"fn is a {type(fn).__name__}; give a function, and then its arguments")
    # A function that is jitted already knows its static arguments.
    jitted = fn if isinstance(fn, type(jax.jit(abs))) else jax.jit(fn)
    calls: list[marker.Sighting] = []
    for seen in marker.sightings(jitted.trace(*args, **kwargs).jaxpr):
        # A backward pass belongs to the latest such call that has none yet.
        waiting = [
            i for i, call in enumerate(calls) if not call.backward and call.note == seen.note
        ]
        if seen.backward and waiting:
            calls[waiting[-1]] = calls[waiting[-1]]._replace(backward=True)
        else:
            calls.append(seen)
    return Explanation(map(_record, calls))


def _record(seen: marker.Sighting) -> Record | LinearRecord:
    return (attention_record if isinstance(seen.note, CallRecord) else linear_record).describe(seen)
