"""Turn the data settings into files on this machine."""

import json
from itertools import islice
from pathlib import Path

from lexp.data import arithmetic
from lexp.data.cache import cached
from lexp.spec.digest import file_digest
from lexp.spec.errors import InputError
from lexp.spec.groups import DataSpec
from lexp.spec.inputs import DataFile

_GENERATED_SIZES = {"train": 1000, "held_out": 100}
_MOST_GENERATED = 1_000_000


def find_data(data: DataSpec) -> tuple[list[DataFile], list[DataFile]]:
    """The training files, and the held-out ones if they are separate."""
    train, held_out = _generate(data) if data.path is None else (_find("data.path", data.path), [])
    if data.eval_path is not None:
        held_out = _find("data.eval_path", data.eval_path)
    return _pinned(train), _pinned(held_out)


def _pinned(paths: list[Path]) -> list[DataFile]:
    return [DataFile(path=path.absolute(), digest=file_digest(path)) for path in paths]


def _find(key: str, where: str) -> list[Path]:
    path = Path(where).expanduser()
    if not path.is_file():
        raise InputError(f"{key}={where}: no such file.")
    return [path]


def _generate(data: DataSpec) -> tuple[list[Path], list[Path]]:
    # Held-out rows come first, so they do not depend on how many rows train.
    sizes = {
        "held_out": data.eval_size or _GENERATED_SIZES["held_out"],
        "train": data.train_size or _GENERATED_SIZES["train"],
    }
    if sum(sizes.values()) > _MOST_GENERATED:
        raise InputError(f"data={data.name} has at most {_MOST_GENERATED:,} rows; lower data.train_size.")

    def write(folder: Path) -> None:
        rows = arithmetic.problems(data.split_seed)
        for part, size in sizes.items():
            with (folder / f"{part}.jsonl").open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row) + "\n" for row in islice(rows, size))

    folder = cached("generated", [file_digest(Path(arithmetic.__file__)), data.split_seed, sizes], write)
    return [folder / "train.jsonl"], [folder / "held_out.jsonl"]
