"""Chooses a schedule by playing plans against a topology. It needs no device."""
