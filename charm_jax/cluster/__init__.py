"""Devices as they are: their kind, their links and their meshes."""
