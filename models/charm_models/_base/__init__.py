"""Helpers for the other folders: optional imports, and checks of a dataclass's fields."""
