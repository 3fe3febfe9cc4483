"""What the library knows of the hardware: the kind of each device, and the links between devices.

Start with `topology.py`, the description of a cluster that the planner works from;
`topology_file.py` stores one. `chips.py` identifies a device, for the choice of a kernel.
`exposure.py` detects set-ups in which transfers won't overlap compute, and `absent_gpus.py` makes
meshes of GPUs that can be compiled for without being there.
"""
