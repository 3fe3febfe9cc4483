"""Linear attention over a sharded sequence: the gated delta rule, and its plain gated form.

A *run* of consecutive tokens maps the state that enters it affinely, ``S -> M S + U``. So each
device scans its own runs, and devices exchange only the *summaries* ``(M, U)``.

A call goes through `api.py` and `arguments.py`, then `dispatch.py`, which enters ``shard_map``, and
`per_shard.py`, which cuts a shard into `runs.py`'s runs. `passes.py` has the method itself: it
joins a kernel from `kernels/` to the exchange of `exchange.py`. `isolation.py` keeps a NaN in its
document.
"""
