"""Small helpers for the rest of the package.

`axes.py` checks mesh axes and types arrays over them, `dtypes.py` picks the dtypes of sums, and
`fields.py` validates the fields of settings classes.
"""
