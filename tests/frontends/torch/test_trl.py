"""A bug that was released and then fixed: https://github.com/huggingface/trl/pull/7195."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.frontends.torch.support import checked, lines


@pytest.fixture
def offloading(request, version):
    """The released module, loaded alone, as the rest of trl needs many more packages."""
    target = request.config.cache.mkdir("trl") / version
    path = target / "trl" / "models" / "activation_offloading.py"
    if not path.exists():
        command = [
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--upgrade",
            "--target",
            target,
            f"trl=={version}",
        ]
        install = subprocess.run(
            [sys.executable, "-m", *command], capture_output=True, text=True, check=False
        )
        if install.returncode:
            pytest.skip(f"could not install trl {version}: {install.stderr.strip()[-300:]}")
    spec = importlib.util.spec_from_file_location("activation_offloading", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def gradients(device, offload):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *[layer for _ in range(4) for layer in (torch.nn.Linear(32, 32), torch.nn.GELU())]
    )
    inputs = torch.randn(16, 32).to(device)
    model.to(device)
    with offload():
        loss = model(inputs).square().sum()
    loss.backward()
    return [parameter.grad.tolist() for parameter in model.parameters()]


def on_a_side_stream(offloading):
    manager = offloading.OffloadActivations()
    manager.virtual_memory_safe_pct = 100  # its warning about a full machine needs accelerate to be set up
    with torch.cuda.stream(torch.cuda.Stream()):
        return gradients("cuda", lambda: manager)


@pytest.mark.parametrize("version", ["1.13.0"])
def test_the_release_with_the_bug_copies_activations_before_they_are_computed(offloading):
    report, _ = checked(on_a_side_stream, offloading)
    races = [finding for finding in report.findings if finding.kind == "race"]
    copy = "cpu_tensor.copy_(activation, non_blocking=True)"
    race = next(race for race in races if lines(race) == ["loss = model(inputs).square().sum()", copy])
    assert Path(race.sites[1][0]).name == "activation_offloading.py"
    assert "`self.s1.wait_stream(stream)`" in race.fix


@pytest.mark.parametrize("version", ["1.14.0"])
def test_the_next_release_is_clean(offloading):
    report, result = checked(on_a_side_stream, offloading)
    assert not report.findings, str(report)
    assert result == gradients("cpu", torch.enable_grad)
    assert "copy to the host" in {span.name for span in report.trace.spans if span.track == "self.s1"}
