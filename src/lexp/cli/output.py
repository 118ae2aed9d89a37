"""Write the file that `--out` names."""

from pathlib import Path

from lexp.results import atomic
from lexp.spec.errors import InputError


def write_output(path: Path, text: str) -> None:
    if path.is_dir():
        raise InputError(f"--out {path} is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and (path.is_symlink() or not path.is_file()):  # Such as /dev/stdout.
            path.write_text(text, encoding="utf-8")
        else:
            atomic.write_text(path, text)
    except OSError as error:
        raise InputError(f"--out {path} cannot be written: {error.strerror}.") from error
