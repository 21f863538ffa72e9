"""Install the package as a user would, with no extras, and run its demo outside the checkout."""

import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def check(requirement, folder, kind, **environment):
    def run(program, *args, **options):
        return subprocess.run([folder / "bin" / program, *args], cwd=folder, text=True, **options)

    venv.create(folder, with_pip=True)
    run("python", "-m", "pip", "install", "-q", requirement, check=True, env=os.environ | environment)
    assert f"({kind}" in run("asyncgert", "--version", capture_output=True).stdout
    forced = run(
        "asyncgert", "--version", capture_output=True, env=os.environ | {"ASYNCGERT_INTERPRETED": "1"}
    )
    assert "(interpreted" in forced.stdout
    run("asyncgert", "demo", "--trace", "demo.html", check=True)
    assert "<canvas" in (folder / "demo.html").read_text(encoding="utf-8")
    (folder / "script.py").touch()
    for command, extra in (["run", "model.onnx"], "onnx"), (["check", "script.py"], "torch"):
        refused = run("asyncgert", *command, capture_output=True)
        assert refused.returncode == 2 and f"the {extra} extra" in refused.stderr, refused.stderr
    [remedy] = re.findall("Run `(.*)`", run("asyncgert", "run", "model.onnx", capture_output=True).stderr)
    subprocess.run(remedy, shell=True, cwd=folder, check=True)
    assert "No such file" in run("asyncgert", "run", "model.onnx", capture_output=True).stderr


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", scratch, CHECKOUT], check=True
        )
        check(*scratch.glob("*.whl"), scratch / "from-wheel", "compiled")
        check(f"git+{CHECKOUT.as_uri()}", scratch / "from-git", "interpreted", CC="no-such-compiler")
    print("Both installs work: compiled, and with no C compiler.")
