"""Counts what a traced program sends."""

from typing import NamedTuple

import jax
import jax.extend
import numpy as np

COLLECTIVES = ("ppermute", "psum", "pmax", "all_gather", "all_to_all", "reduce_scatter")


class Send(NamedTuple):
    primitive: str
    shape: tuple
    size: int  # Bytes from each sender.
    pairs: tuple
    launch: int | None


def sends(function, *arguments):
    """The collectives that are left once dead code is gone."""
    found, launches = [], iter(range(10**9))

    def walk(jaxpr, repeats, launch):
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            if name.startswith(COLLECTIVES):
                pairs = tuple(equation.params.get("perm", ()))
                for x in (variable.aval for variable in equation.invars):
                    size = x.size * x.dtype.itemsize
                    found.extend([Send(name, x.shape, size, pairs, launch)] * repeats)
            inner = next(launches) if name == "xla_metadata_call" else launch
            for child in jax.extend.core.jaxprs_in_params(equation.params):
                walk(child, repeats * (equation.params["length"] if name == "scan" else 1), inner)

    walk(jax.make_jaxpr(function)(*arguments).jaxpr, 1, None)
    return found


def link_bytes(found, devices):
    """[sender, receiver]."""
    total = np.zeros((devices, devices), np.int64)
    for send in found:
        assert send.primitive == "ppermute"
        for source, target in send.pairs:
            total[source, target] += send.size * (source != target)
    return total


def busiest_uplink(links, group_size):
    """With an uplink for each device."""
    group = np.arange(len(links)) // group_size
    return (links * (group[:, None] != group)).sum(1).max()
