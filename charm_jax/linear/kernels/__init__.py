"""The recurrence on one device, a chunk of tokens at a time. A kernel knows nothing of devices.

`interface.py` has the chunked algorithm and its stages, `xla.py` the form that serves every call,
`hopper/` the Pallas kernel, and `table.py` the choice.
"""
