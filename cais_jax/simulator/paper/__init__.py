"""The CAIS paper's evaluation, rerun beside its published figures."""
