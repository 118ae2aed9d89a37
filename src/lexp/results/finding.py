"""Find the cells below a folder."""

from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from lexp.results.damage import has_damaged_result
from lexp.results.folder import CellFolder, NewerSchemaError
from lexp.results.record import Result
from lexp.utils.errors import InputError

_MLFLOW_FOLDERS = ("mlruns", "mlartifacts")


def find_cells(path: Path) -> Iterator[CellFolder]:
    """Yield the cells at or below `path`, finished or not."""
    folder = CellFolder(path)
    if folder.result_file.exists() or folder.progress_file.exists():
        yield folder
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if child.is_dir() and not child.name.startswith(".") and child.name not in _MLFLOW_FOLDERS:
                yield from find_cells(child)


def readable_cells(path: Path, but: Container[CellFolder] = ()) -> Iterator[tuple[CellFolder, Result]]:
    """Yield cells with their records, skipping those that a later release wrote instead of failing."""
    for folder in (each for each in find_cells(path) if each not in but):
        try:
            record = folder.record()
        except NewerSchemaError:
            continue
        if record is not None:
            yield folder, record


def scan_cells(paths: Iterable[Path]) -> tuple[dict[CellFolder, Result], list[CellFolder]]:
    """Return the finished cells with their results, and the cells whose result is damaged."""
    finished, damaged = {}, []
    for folder in current_cells(paths):
        if (result := folder.result()) and result.spec:
            finished[folder] = result
        elif has_damaged_result(folder):
            damaged.append(folder)
    return without_trials(finished), damaged


def is_trial(result: Result) -> bool:
    """Whether it is a trial, other than one that a search timed in place of training."""
    return bool(result.spec.get("trial")) and not result.timed_for


def without_trials(finished: dict[CellFolder, Result]) -> dict[CellFolder, Result]:
    """Trials count only if there is nothing else."""
    return {cell: result for cell, result in finished.items() if not is_trial(result)} or finished


def current_cells(paths: Iterable[Path]) -> list[CellFolder]:
    """The cells at or below `paths`, each once. One that a rerun replaced counts only if it is named itself."""
    found: dict[CellFolder, None] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such folder. Name the folder that holds the results.")
        root = (path.parent if path.name == "result.json" else path).resolve()
        for folder in find_cells(root):
            if folder.path == root or not folder.is_set_aside:
                found[folder] = None
    return list(found)
