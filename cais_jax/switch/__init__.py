"""An emulation of the CAIS switch, which computes real results and counts what would merge.

Under CAIS a kernel reads another GPU's memory with ``ld.cais``, and adds into it with ``red.cais``.
The GPU that owns an address is its *home*. Requests are for one *line*, 128 bytes by default. At
each home's *port* on the switch, a *merge unit* keeps a small table, so that all the GPUs' loads of
a line cost the home one read, and their reductions one write. That works only if the requests
arrive close together, so thread blocks that touch the same address on every GPU form a *group*,
whose timing is coordinated.

Start with `rules.py`, the merge unit's state machine. A kernel then passes through these files:

- `pallas.py` takes a user's kernel. `rowwise.py` and `instructions.py` have ready-made ones.
- `operands.py` and `launches.py` evaluate the index maps, which lists every request.
- `arrivals.py` puts the requests in order of time, by the timing model of `coordination.py`.
- `emulation.py` moves the data between devices, and `merge_kernel.py` serves the requests.

`settings.py` and `counters.py` have the public classes. `merge_unit.py` follows the same rules
without data, for the simulator.
"""
