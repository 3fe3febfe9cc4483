"""Helpers that all four packages share. None of them is public, and they import nothing else of the
project.

Start with `overlap.py`, which explains how transfers are made to run during compute.

- Overlap: `overlap.py`, `packing.py` and `xla_flags.py`.
- Checks of arguments: `checks.py`, `options.py` and `integers.py`.
- Arithmetic: `promotion.py` for dtypes, and `rotary.py` for RoPE.
- Reports: `performance.py` warns of slow paths, and `perfetto.py` writes timelines.
- `compat/` has every private JAX API, and every difference between JAX's versions.
"""
