"""What any operator on a sharded sequence needs, before its own work on each shard begins.

An operator asks `tokens.find` which mesh and axes shard the sequence, pads with `mapping.pad` until
the length divides, and runs its function on every shard with `mapping.on_shards`. `meshes.py` reads
meshes and shardings for those, and `reorder.py` moves a sharded array between layouts.
"""
