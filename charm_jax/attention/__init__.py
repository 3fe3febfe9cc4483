"""An attention call, from its arguments down to the executor."""
