"""`python -m asyncgert.compiling.build [FOLDER]` compiles each module that has a `.pxd`, in place by default.

A library's name has a digest of all that went into it, so one that exists is up to date. The manifest is
replaced last, so a build that fails or is interrupted leaves the previous one whole.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import Cython
from Cython.Compiler import Main, Options
from setuptools import Distribution, Extension

from asyncgert import compiling

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # annotations are for mypy; as C types they would refuse subclasses
    "nonecheck": True,  # or None in place of an object would crash the process
    "auto_pickle": False,
    "emit_code_comments": False,
}
# Python's own flags are -O3 with debug symbols, which take much longer to compile.
FLAGS = [] if sys.platform == "win32" else ["-O2", "-g0", "-w"]
_MOST_PROCESSES = 8


class BuildError(Exception):
    pass


def build(folder: Path) -> None:
    stems = compiling.modules()
    digests = {name: compiling.digest(stem) for name, stem in stems.items()}
    libraries = {name: folder / _library_name(name, stems) for name in stems}
    missing = [name for name in stems if not libraries[name].exists()]
    missing.sort(
        key=lambda name: -_source(stems[name]).stat().st_size
    )  # so that no core is left with a long one
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES, len(missing) or 1)) as pool:
        jobs = {pool.submit(_compile, name, stems[name], libraries[name]): name for name in missing}
        try:
            for job in as_completed(jobs):
                job.result()
                print(f"compiled {jobs[job]}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    if edited := [name for name in stems if compiling.digest(stems[name]) != digests[name]]:
        for name in missing:  # each may be of either version
            libraries[name].unlink()
        raise BuildError(f"{edited[0]} was edited during the build; build again")
    draft = folder / f"{compiling.MANIFEST}.new"
    draft.write_text("".join(f"{name} {digests[name]} {libraries[name].name}\n" for name in stems), "utf-8")
    manifest = draft.replace(folder / compiling.MANIFEST)
    for unused in set(folder.iterdir()) - {manifest, *libraries.values()}:
        if unused.name.startswith("asyncgert."):
            unused.unlink()


def _source(stem: str) -> Path:
    """A primitive is written twice, and its `.pyx` takes the place of its `.py`."""
    twin = Path(f"{stem}.pyx")
    return twin if twin.exists() else Path(f"{stem}.py")


def _library_name(name: str, stems: dict[str, str]) -> str:
    seen, unseen = {name}, [Path(f"{stems[name]}.pxd"), _source(stems[name])]
    while unseen:
        for line in re.findall(r"(?m)^.*\bcimport\b.*", unseen.pop().read_text("utf-8")):
            words = re.findall(r"[\w.]+", line)
            for other in {*words, *(f"{words[1]}.{word}" for word in words)} & (stems.keys() - seen):
                seen.add(other)
                unseen.append(Path(f"{stems[other]}.pxd"))
    declarations = [compiling.digest(stems[other], (".pxd",)) for other in sorted(seen)]
    tools = Cython.__version__, DIRECTIVES, FLAGS, os.environ.get("CC"), os.environ.get("CFLAGS")
    inputs = repr((compiling.digest(stems[name]), declarations, tools))
    return f"{name}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}{EXTENSION_SUFFIXES[-1]}"


def _compile(name: str, stem: str, library: Path) -> None:
    root = os.path.dirname(compiling.PACKAGE)
    os.chdir(root)  # tracebacks then name `asyncgert/...`, by which `source.py` knows that a frame is ours
    with tempfile.TemporaryDirectory() as scratch:
        c_file = os.path.join(scratch, "module.c")
        options = Options.CompilationOptions(
            Options.default_options, output_file=c_file, include_path=[root], compiler_directives=DIRECTIVES
        )
        if Main.compile_single(os.path.relpath(_source(stem)), options, name).num_errors:
            raise BuildError(f"Cython could not translate {name}")
        extension = Extension(name, [c_file], extra_compile_args=FLAGS)
        command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
        command.build_lib = command.build_temp = scratch
        try:
            command.ensure_finalized()
            command.run()
        except Exception as error:  # each platform has errors of its own
            raise BuildError(f"the C compiler failed on {name}: {error}") from None
        os.replace(shutil.copy(command.get_ext_fullpath(name), f"{library}.new"), library)


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1] if sys.argv[1:] else compiling.BUILT).absolute())
    except BuildError as error:
        sys.exit(f"asyncgert was not compiled: {error}")
