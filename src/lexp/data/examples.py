"""Read prompts and completions from JSONL."""

import json
from collections.abc import Iterator
from pathlib import Path

from lexp.spec.errors import InputError
from lexp.spec.groups import DataSpec

_COLUMNS = (("prompt", "completion"), ("question", "answer"))


def read_examples(path: Path, data: DataSpec) -> Iterator[tuple[str, str]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except ValueError as error:
                raise InputError(f"{path}, line {number}: not valid JSON ({error}).") from None
            for usual in _COLUMNS:
                prompt, completion = data.prompt or usual[0], data.completion or usual[1]
                if isinstance(row, dict) and prompt in row and completion in row:
                    yield str(row[prompt]), str(row[completion])
                    break
            else:
                raise InputError(f"{path}, line {number}: set data.prompt and data.completion to its columns.")
