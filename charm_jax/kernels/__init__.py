"""Tile kernels: attention of some queries against some keys, on one device."""
