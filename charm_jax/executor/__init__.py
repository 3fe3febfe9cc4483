"""Runs plans on local shards, with ``ppermute`` and a tile kernel."""
