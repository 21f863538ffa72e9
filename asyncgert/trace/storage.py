"""A trace's file, which is gzipped if its name ends in .gz."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

from asyncgert.errors import TraceError
from asyncgert.files import FilePath, GiB, SizeLimit, replacing

LIMIT = SizeLimit("a trace", 4 * GiB, TraceError, "Record fewer runs, or use ag.Trace(max_spans=...).")


def is_page(path: FilePath) -> bool:
    return os.fspath(path).lower().removesuffix(".gz").endswith((".html", ".htm"))


def _is_gzipped(path: FilePath) -> bool:
    return Path(path).suffix.lower() == ".gz"


@contextmanager
def writing(path: FilePath) -> Iterator[TextIO]:
    with (
        replacing(path) as partial,
        partial.open("wb") as raw,
        # The header gets the final name, which archivers show, and not that of the partial file.
        gzip.GzipFile(path, "wb", 6, raw) if _is_gzipped(path) else nullcontext(raw) as binary,
        io.TextIOWrapper(binary, encoding="utf-8") as file,
    ):
        yield file


def read_bytes(path: FilePath) -> bytes:
    with LIMIT.open(path) as file:
        if not _is_gzipped(path):
            return file.read()
        try:
            with gzip.open(file) as unpacked:
                # Seeking unpacks and discards, so it measures the content without holding it.
                LIMIT.check(f"{path}, unpacked,", unpacked.seek(LIMIT.most + 1))
                unpacked.seek(0)
                return unpacked.read()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise TraceError(
                f"{path} is not a whole gzip file ({error}); copy or save it again, "
                "or drop the .gz from its name if it is plain JSON"
            ) from None
