"""Rows from JSON: one to a line, in a list, in a list inside an object, or as pandas writes them."""

import re
from collections.abc import Iterator
from typing import IO, Any

from lexp.data.formats.json_stream import JsonStream, TooLongError
from lexp.data.formats.row import TOO_LONG, Reading, Row, RowError

_BARE_CONVERSATION = re.compile(r'\[\s*\{\s*"(role|from|content|value)"\s*:')
_LIST_OF_VALUES = re.compile(r"\[\s*[^\s\[{]")


def json_rows(text: IO[str], reading: Reading) -> Iterator[Row]:
    head = text.read(256).lstrip()
    stream = JsonStream(text, reading)
    is_bare_row = reading.columns and _LIST_OF_VALUES.match(head)
    if (
        stream.peek() == "["
        and not is_bare_row
        and not (_BARE_CONVERSATION.match(head) and _starts_with_turns(text, reading))
    ):
        stream = JsonStream(text, reading)
        while stream.take("["):
            yield from stream.rows_until("]")
    elif stream.peek() == "{" and (whole := _in_one_object(text, reading)) is not None:
        yield from whole
        return
    else:
        stream = JsonStream(text, reading)
    while stream.peek():
        yield stream.row()
        stream.take(",")


def _starts_with_turns(text: IO[str], reading: Reading) -> bool:
    stream = JsonStream(text, reading)
    stream.take("[")
    return bool({"role", "from"} & stream.row().value.keys())


def _in_one_object(text: IO[str], reading: Reading) -> Iterator[Row] | None:
    """The rows of a file that is one object around them all. None if its objects are the rows."""
    stream = JsonStream(text, reading)
    try:
        whole = stream.value()
    except TooLongError:
        return _listed_rows(text, reading)
    except RowError as cause:
        raise reading.error(stream.line, cause) from None
    if stream.peek():
        return None
    if (frame := _frame_rows(whole, reading)) is not None:
        reading.unit = "row"
        return map(Row, range(1, len(frame) + 1), frame)
    lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    lists = [value for value in lists if not {"role", "content"} <= value[0].keys()]  # Those are a row's turns.
    wraps = any(reading.is_header(list(value[0])) and "role" not in value[0] for value in lists)
    return _listed_rows(text, reading) if wraps or (lists and not reading.is_header(list(whole))) else None


def _frame_rows(whole: dict[str, Any], reading: Reading) -> list[Any] | None:
    """The layouts of DataFrame.to_json, and a dictionary of lists."""
    values = list(whole.values())
    if isinstance(columns := whole.get("columns"), list) and isinstance(data := whole.get("data"), list):
        if all(isinstance(cells, list) and len(cells) == len(columns) for cells in data):
            return [dict(zip(map(str, columns), cells, strict=True)) for cells in data]
    elif values and all(isinstance(value, dict) for value in values):
        if reading.is_header(list(whole)):
            labels = dict.fromkeys(label for value in values for label in value)
            return [{name: value.get(label) for name, value in whole.items()} for label in labels]
        return values
    elif values and all(_is_column(value) and len(value) == len(values[0]) for value in values):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    return None


def _is_column(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not isinstance(value[0], dict)


def _listed_rows(text: IO[str], reading: Reading) -> Iterator[Row]:
    stream, found = JsonStream(text, reading), None
    stream.take("{")
    first_line = stream.line
    while not stream.take("}"):
        name = stream.row().value
        if not stream.take(":"):
            raise reading.error(stream.line, "not valid JSON: expected ':'")
        if not stream.take("["):
            stream.row()
        elif stream.peek() != "{":
            sum(1 for _ in stream.rows_until("]"))
        elif found is None:
            found = name
            yield from stream.rows_until("]")
        else:
            raise reading.error(stream.line, f"both '{found}' and '{name}' hold rows. Save each as its own file")
        stream.separator("}")
    if found is None or stream.peek():
        raise reading.error(first_line, f"{TOO_LONG}. If it is a whole table, save it with one row to a line")
