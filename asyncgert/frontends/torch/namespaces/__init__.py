"""`torch.cuda`, `torch.accelerator` and `torch.npu`, as they are during a check.

Each public name is modelled, or gives a plausible answer (`answers.py`), or is listed as unchecked
(`unmodelled.py`). A function without a stand-in is torch's own, and calls only those that have one. Streams
and graphs have their stand-ins in the folder above. tests/frontends/torch/test_names.py calls every name.
"""
