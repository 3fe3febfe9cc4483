"""Tile kernels: flash attention of some queries against some keys, on one device.

Start with `interface.py`, which says what every kernel takes and gives. `table.py` lists the
kernels and picks one for a call. `pallas/` has our GPU kernels, `cudnn/` calls NVIDIA's, and
`xla.py` runs
anywhere.
"""
