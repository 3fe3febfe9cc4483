"""Parses JSON within stated limits."""

import json

MAX_DEPTH = 100
DECODER = json.JSONDecoder(strict=False)


def parse(text: str, start: int = 0) -> tuple[object, int]:
    """The JSON value at ``start``, and its end."""
    too_deep = f"nested over {MAX_DEPTH} deep"
    try:
        value, end = DECODER.raw_decode(text, start)
    except RecursionError:
        raise json.JSONDecodeError(too_deep, text, start) from None
    except json.JSONDecodeError:
        raise
    except ValueError:  # Python reads no integer of thousands of digits.
        raise json.JSONDecodeError("a number is too long", text, start) from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            inside = (x.values() if isinstance(x, dict) else x for x in level)
            level = [x for items in inside if not isinstance(items, str) for x in items]  # type: ignore[attr-defined]
            level = [x for x in level if isinstance(x, list | dict)]
        if level:
            raise json.JSONDecodeError(too_deep, text, start)
    return value, end


def unpacked(value: object, name: str) -> object:
    """Parses a string that holds a JSON list or object, as a table's cell may. Other values are
    returned as they are.
    """
    if not isinstance(value, str) or not (text := value.strip()).startswith(("{", "[", '"{')):
        return value
    try:
        found, end = parse(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not valid JSON ({error.msg}); fix it") from error
    if end < len(text):
        raise ValueError(f"{name} goes on after its JSON; give one value, or a list")
    return unpacked(found, name)


def shown(value: object) -> str:
    return json.dumps(value, default=repr)[:40]
