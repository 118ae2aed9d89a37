"""Find the image that a row names or holds."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lexp.data.formats.row import RowError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".pgm", ".ppm")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"BM", b"II*\0", b"MM\0*")


def image_in(value: Any, column: str, folder: Path) -> Path | bytes:
    """`folder` is that of the file which holds the row. `datasets` stores an image as its `bytes` and `path`."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip():
        raise RowError(f"'{column}' should name or hold one image" + (", and is empty" if not value else ""))
    if "://" in value:
        raise RowError(f"'{column}' is a web address, and lexp fetches no images. Download them, and name their files")
    # Unlike Path.is_file, this raises nothing for a name that is too long.
    if found := next(filter(os.path.isfile, _places(value, folder)), None):
        return found
    raise RowError(f"the image {value[:200]!r} is missing from {folder}")


def looks_like_image(value: Any) -> bool:
    """Whether this is an image, its file or its address, or a list of those."""
    if isinstance(value, list):
        return bool(value) and looks_like_image(value[0])
    if isinstance(value, dict):
        return looks_like_image(value.get("bytes")) or looks_like_image(value.get("path") or value.get("url"))
    if isinstance(value, bytes):
        return value.startswith(_SIGNATURES) or value[8:12] in (b"WEBP", b"avif")
    name = value.partition("?")[0].lower() if isinstance(value, str) else ""
    return name.endswith(IMAGE_SUFFIXES) or name.startswith("data:image/")


def _places(name: str, folder: Path) -> Iterator[Path]:
    """As written, and then as it may have come from Windows or macOS."""
    portable = name.strip().replace("\\", "/")
    for spelling in (name, portable, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))):
        yield from (folder / spelling, folder / "images" / spelling)
