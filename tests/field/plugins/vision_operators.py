"""Lets PyPI's torchvision be imported beside torch's CPU build. It is also a plugin, for timm's own tests.

torchvision cannot load its compiled operators there, and then fails for want of two of their names.
"""

import torch


def declare_operators():
    if "+cpu" in torch.__version__ and not hasattr(torch.ops.torchvision, "nms"):
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float limit) -> Tensor")


def pytest_load_initial_conftests():
    declare_operators()
