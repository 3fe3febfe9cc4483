"""Counts work in lines of Python, which unlike time is the same on every run."""

import sys


def lines_run(function):
    """How many lines of the two libraries `function()` runs, and its result."""
    count = 0

    def on_line(frame, event, argument):
        nonlocal count
        count += event == "line"
        return on_line

    def on_call(frame, event, argument):
        ours = frame.f_globals.get("__name__", "").startswith(("charm_jax", "cais_jax"))
        return on_line if ours else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        result = function()
    finally:
        sys.settrace(before)
    return count, result
