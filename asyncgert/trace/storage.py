"""A trace's file, which is saved gzipped if its name ends in .gz."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TextIO

from asyncgert.errors import TraceError
from asyncgert.files import FilePath, GiB, SizeLimit, replacing

LIMIT = SizeLimit("a trace", 4 * GiB, TraceError, "Record fewer runs, or use ag.Trace(max_spans=...).")
_GZIP_MAGIC = b"\x1f\x8b"


def is_page(path: FilePath) -> bool:
    return os.fspath(path).lower().removesuffix(".gz").endswith((".html", ".htm"))


@contextmanager
def writing(path: FilePath) -> Iterator[TextIO]:
    is_gzipped = os.fspath(path).lower().endswith(".gz")
    with (
        replacing(path) as partial,
        partial.open("wb") as raw,
        # The header gets the final name, which archivers show, and not that of the partial file.
        gzip.GzipFile(path, "wb", 6, raw) if is_gzipped else nullcontext(raw) as binary,
        io.TextIOWrapper(binary, encoding="utf-8") as file,
    ):
        yield file


def read_bytes(path: FilePath) -> bytes:
    with LIMIT.open(path) as file:
        # By content, since a file named .gz may hold plain JSON.
        is_gzipped = file.read(2) == _GZIP_MAGIC
        file.seek(0)
        if not is_gzipped:
            return file.read()
        try:
            with gzip.open(file) as unpacked:
                # Seeking unpacks and discards, so it measures the content without holding it.
                LIMIT.check(f"{path}, unpacked,", unpacked.seek(LIMIT.most + 1))
                unpacked.seek(0)
                return unpacked.read()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise TraceError(f"{path} is not a whole gzip file ({error}); copy or save it again") from None
