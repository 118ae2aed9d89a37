"""Rows from Parquet and Arrow files."""

from collections.abc import Iterator
from typing import IO, Any

from lexp.data.formats.row import MOST_CHARACTERS, TOO_LONG, Reading, Row, RowError, check_nesting
from lexp.spec.errors import InputError, one_line

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_ROWS_AT_ONCE = 256


def columnar_rows(file: IO[bytes], reading: Reading) -> Iterator[Row]:
    import pyarrow as pa

    reading.unit, number = "row", 0
    try:
        for batch in _batches(file):
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                    number += 1
                    check_nesting(row)
                    if _characters(row) > MOST_CHARACTERS:
                        raise RowError(TOO_LONG)
                    yield Row(number, {name: _without_gaps(value) for name, value in row.items()})
    except RowError as cause:
        raise reading.error(number, cause) from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{reading.path} is damaged after row {number}. {one_line(error, 160)}") from None


def _batches(file: IO[bytes]) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    magic = file.read(8)
    file.seek(0)
    if magic.startswith(PARQUET):
        # Buffered, so that a large row group is not read whole.
        yield from parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_ROWS_AT_ONCE)
    elif magic.startswith(ARROW_FILE):
        reader = ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from ipc.open_stream(file)


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _without_gaps(value: Any) -> Any:
    """A column's structs all have every field that any has, with null for those that were absent."""
    if isinstance(value, dict):
        return {name: _without_gaps(item) for name, item in value.items() if item is not None}
    return [_without_gaps(item) for item in value] if isinstance(value, list) else value
