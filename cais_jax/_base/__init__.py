"""Mesh axes and dtypes: what the matmuls and the switch both stand on."""
