"""Reading a file only if it is of a sane size, and saving one without leaving half of it over a good one."""

import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]

MiB, GiB = 2**20, 2**30


@dataclass(frozen=True)
class SizeLimit:
    """The most that we read of one kind of file, so that a wrong or damaged one cannot fill the memory."""

    kind: str  # such as "a trace"
    most: int  # in bytes
    error: type[Exception]
    remedy: str

    def check(self, what: FilePath, size: int) -> None:
        if size > self.most:
            limit = f"{self.most / GiB:g} GiB" if self.most >= GiB else f"{self.most / MiB:g} MiB"
            raise self.error(f"{what} is over the limit of {limit} for {self.kind}. {self.remedy}")

    @contextmanager
    def reporting_memory(self, what: FilePath) -> Iterator[None]:
        """What is under the limit may still be too much for this machine."""
        try:
            yield
        except MemoryError:
            raise self.error(f"{what} does not fit in this machine's memory. {self.remedy}") from None

    @contextmanager
    def open(self, path: FilePath) -> Iterator[BinaryIO]:
        """Yield the file, seekable, if it is within the limit. A MemoryError in the block is reported."""
        with self.reporting_memory(path), open(path, "rb") as file:
            if os.path.isfile(path):
                self.check(path, os.path.getsize(path))
                yield file
            else:  # a pipe shows its size only as it is read
                copy = io.BytesIO()
                while chunk := file.read(MiB):
                    copy.write(chunk)
                    self.check(path, copy.tell())
                copy.seek(0)
                yield copy


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` if the block succeeds."""
    if _is_stream(path):
        yield Path(path)
        return
    with _scratch_beside(path) as (partial, target):
        yield partial
        if target.is_file():
            shutil.copymode(target, partial)
        partial.replace(target)


def require_writable(path: FilePath) -> None:
    """Raise now the OSError that `replacing(path)` would raise, before work is spent on the content."""
    if not _is_stream(path):
        with _scratch_beside(path) as (partial, _):
            partial.touch()


def _is_stream(path: FilePath) -> bool:
    """Whether it is something like /dev/null, which must stay what it is."""
    return Path(path).is_char_device() or Path(path).is_fifo()


@contextmanager
def _scratch_beside(path: FilePath) -> Iterator[tuple[Path, Path]]:
    """Yield an unused path and, in the same folder, the file that `path` leads to. Errors name `path`."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with suppress(FileNotFoundError):
            target.stat()  # raises for a loop of links, which `realpath` lets through
        yield partial, target
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()
