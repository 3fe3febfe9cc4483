"""The gated delta rule on Hopper, in Pallas's Mosaic GPU dialect, for bfloat16 heads of 128.

The letters are those of `interface.py`. Only `scan.py` goes through the chunks in turn, with two
products a chunk on its critical path. Every other kernel has a thread block for each chunk.

Start with `kernel.py`, which lists the stages. `prepare.py` has what the scans read, `outputs.py`
and `gradients.py` what follows from their results, and `tiles.py` what all of them share.
"""
