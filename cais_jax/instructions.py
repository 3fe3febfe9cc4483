"""``ld.cais`` and ``red.cais``: remote loads and reductions that the switch merges."""

from typing import Any


def exchange(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError("mode='switch' is not built yet; use 'barrier' or 'overlap'")


ld_cais = red_cais = exchange
