"""What every source yields, and where rows are kept once they are read."""

import hashlib
import io
import os
import reprlib
import tempfile
import weakref
from array import array
from collections.abc import Generator
from typing import Any, Literal

from pydantic_core import PydanticSerializationError, from_json, to_json

from jaxrl.errors import JaxrlError

Row = dict[str, Any]
Rows = Generator[tuple[int, Row], None, None]  # each with its line or row number, from 1
Split = Literal["train", "eval"]

MAX_ROW = 8 * 2**20
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW >> 20} MiB."


class RowError(JaxrlError):
    """A fault in one row. `load_problems` adds the recipe key and the source."""

    def __init__(self, message: str, number: int | None = None) -> None:
        super().__init__(message)
        self.number = number  # filled in by whoever knows it


def found_in(row: Row, column: str, value: Any) -> str:
    """Completes "... needs text in `column`, which is"."""
    return reprlib.repr(value) if column in row else f"not among the columns {sorted(row)}"


def encode(value: Any) -> bytes:
    """JSON, in which bytes, dates and decimals become text and arrays become lists."""
    try:
        return to_json(value, fallback=lambda array: array.tolist())
    except PydanticSerializationError as error:
        raise RowError(f"a value is not UTF-8 text, a number or a collection of them ({error}).") from None


class Store:
    """Values in an unnamed temporary file, since a million rows take gigabytes as Python objects."""

    def __init__(self) -> None:
        raw = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as the store)
        weakref.finalize(self, raw.close)  # without a last flush, which would fail again on a full disk
        self._file = io.BufferedWriter(raw, 2**20)
        self._offsets = array("q", [0])
        self.hash = hashlib.sha256()

    def append(self, value: Any) -> None:
        data = encode(value)
        if len(data) > MAX_ROW:
            raise RowError(TOO_LARGE)
        self._file.write(data)
        self._offsets.append(self._offsets[-1] + len(data))
        self.hash.update(data)

    def flush(self) -> None:
        """Makes what was appended readable."""
        self._file.flush()

    def __getitem__(self, index: int) -> Any:
        start, end = self._offsets[index], self._offsets[index + 1]
        return from_json(os.pread(self._file.fileno(), end - start, start))
