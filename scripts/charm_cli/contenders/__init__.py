"""Attention problems with known answers, and the kernels that ``bench`` and ``doctor`` try."""
