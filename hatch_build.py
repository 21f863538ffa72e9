"""Compiles the hot modules as the package is built. If that fails, the package is pure Python."""

import os
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Compile(BuildHookInterface):
    def initialize(self, version, build_data):
        self.scratch = tempfile.TemporaryDirectory()
        compiling = runpy.run_path(os.path.join(self.root, "asyncgert", "compiling", "__init__.py"))
        # The compiled modules count on CPython and its global lock.
        is_supported = sys.implementation.name == "cpython" and not sysconfig.get_config_var(
            "Py_GIL_DISABLED"
        )
        if compiling["is_refused"]() or not is_supported:
            return
        folder = compiling["BUILT"] if version == "editable" else self.scratch.name
        command = [sys.executable, "-m", "asyncgert.compiling.build", folder]
        if subprocess.run(
            command, cwd=self.root, env={**os.environ, "ASYNCGERT_INTERPRETED": "1"}
        ).returncode:
            self.app.display_warning("asyncgert could not be compiled, and will run interpreted.")
        elif version != "editable":
            build_data["force_include"][folder] = Path(compiling["BUILT"]).relative_to(self.root).as_posix()
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
