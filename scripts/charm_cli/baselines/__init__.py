"""The baselines and the test problems on which ``bench`` and ``doctor`` compare attention kernels.

`kernels.py` says how to call each implementation: ours, cuDNN's, ``jax.nn``'s and PyTorch's.
`attention_case.py` and `decoding_case.py` draw random inputs, and check any implementation's
results on them against the float64 reference. `linear_case.py` does both for linear attention.
"""
