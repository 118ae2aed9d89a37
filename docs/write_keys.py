"""Rewrite the table that ends configuration.md from the schema."""

import json
from pathlib import Path

from lexp.spec.keys import fields

PAGE = Path(__file__).with_name("configuration.md")
MARK = "from the schema. -->\n"


def current_page() -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in sorted(fields().items(), key=lambda item: "." in item[0]):
        if not key.endswith(".name"):
            unset = field.is_required() or field.default in (None, {}, [])
            default = "" if unset else f"`{json.dumps(field.default).replace(chr(34), '')}`"
            rows.append(f"| `{key}` | {default} | {field.description} |")
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + "\n".join(rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
