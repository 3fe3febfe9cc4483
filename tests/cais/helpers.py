import heapq
import itertools
import math

import jax
import numpy as np

import cais_jax
from cais_jax.switch.rules import Event

# On a CPU, "auto" is "barrier".
MODES = ("barrier", "overlap", "switch")


def mesh_of(**sizes):
    devices = np.array(jax.devices()[: math.prod(sizes.values())])
    return jax.sharding.Mesh(devices.reshape(tuple(sizes.values())), tuple(sizes))


def integers(seed, *shape):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def settings(mode):
    """In switch mode, a table so small that even tiny tensors overflow it."""
    crowded = cais_jax.Switch(entries=2, coordinated=False, line_bytes=16, switches=2)
    return {"mode": mode, "switch": crowded if mode == "switch" else None}


def value_and_cotangents(function, arguments, cotangent):
    @jax.jit
    def both(arguments, cotangent):
        value, pull_back = jax.vjp(function, *arguments)
        return value, pull_back(cotangent)

    return both(arguments, cotangent)


def replay(unit, queue):
    """Feeds a `MergeUnit` one switch's rows of `arrivals.queued`, until its table is empty."""
    fetches = []
    for row in itertools.chain(queue, [None]):
        time, event, source, address, returns, _ = (2**62, *[0] * 5) if row is None else row
        while fetches and fetches[0][0] <= time:
            unit.data(*heapq.heappop(fetches))
        unit.expire(time)
        if row is not None:
            rule, _, _ = unit.request(time, Event(event), source, address)[-1]
            if rule.fetch and not rule.answer:
                heapq.heappush(fetches, (returns, address))
