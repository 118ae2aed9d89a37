"""JSON objects in a text that may have other lines above and below them."""

import json
import re
from typing import Any

from lexp.data.formats.row import MOST_NESTING, RowError, check_nesting
from lexp.interop.base import FormatError, Record

_OPENING = re.compile(r'\{\s*"')
_LAST_WORD = re.compile(r'[^\s,:{}\[\]]*"?\s*')


def find_objects(text: str, marker: re.Pattern[str]) -> list[Record]:
    """The outermost objects that hold the marker."""
    found, position = [], 0
    while mark := marker.search(text, position):
        opening = _OPENING.search(text, position, mark.end())
        if opening is None:
            raise FormatError(f"line {text.count(chr(10), 0, mark.start()) + 1}: the start of the JSON is missing")
        try:
            value, position = json.JSONDecoder().raw_decode(text, opening.start())
            check_nesting(value)
        except json.JSONDecodeError as error:
            if _is_cut_off(error):
                raise FormatError(f"it is cut off at line {error.lineno}, before the JSON ends") from None
            if error.pos >= mark.start() or not text[: opening.start()].strip():
                raise FormatError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
            position = max(error.pos, opening.end())
        except (RecursionError, RowError):
            raise FormatError(f"it is nested deeper than the limit of {MOST_NESTING} levels") from None
        except ValueError:
            raise FormatError("it holds a number that is too long") from None
        else:
            found += [value] * (position > mark.start())
    return found


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def _is_cut_off(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or bool(_LAST_WORD.fullmatch(error.doc, error.pos))
