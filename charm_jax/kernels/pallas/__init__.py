"""Flash attention for NVIDIA GPUs, written in Pallas's Mosaic GPU dialect.

Every kernel has one shape. A thread block keeps a block of one side's tokens in shared memory:
these are its *rows*. Blocks of the other side's tokens, the *columns*, stream past, one in each
*step*.
In the forward pass rows are queries and columns are keys; the backward pass has kernels of both
kinds.

Two words differ from a plan's. A plan's *tile* is one whole launch, and a *work tile* is one thread
block's part of it. A plan's steps are made of launches, and the steps here are turns of a main
loop.

Start with `kernel.py`, which pads a tile and picks the kernels to launch. Then:

- `forward.py`, `backward.py` and `decoding.py` have each pass's arithmetic, the same on every GPU.
  `scores.py` and `mask.py` turn a block of dot products into masked logits, with `table_bits.py`
  for a block-sparse mask.
- `hopper/`, `blackwell/` and `ampere.py` have the main loops, which load blocks and multiply them.
- `wide_heads.py` cuts heads of more than 256 channels into pieces that fit a thread block.
- `flash_kernel.py` is the base class that joins the two, and `work_tile.py` is what one thread
  block and one warpgroup see of the arrays.
- `work_lists.py` says which blocks the mask leaves to compute, `tile_scheduler.py` in which order
  thread blocks start, and `tuning.py` how large the blocks are.
"""

from charm_jax.kernels.pallas.kernel import PallasKernel
from charm_jax.kernels.pallas.tuning import Blocks, Tuning

__all__ = ["Blocks", "PallasKernel", "Tuning"]
