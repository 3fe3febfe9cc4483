"""Mesh axes, dtypes and checks of settings: what the rest of the package stands on."""
