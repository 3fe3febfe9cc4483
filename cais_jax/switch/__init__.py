"""The CAIS switch: its settings, its table of rules, and the emulation that follows them."""
