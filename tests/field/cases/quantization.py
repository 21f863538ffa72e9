"""torchao's quantised modules, whose weights are tensor subclasses, on their way to the device."""

import copy
from functools import partial

import torch

from tests.field import Edit, case

RELEASE = "torchao==0.18.0"
# torchao has no stream code here, so the bug is planted in its user. The text occurs in this line too.
NO_WAIT = Edit(__name__, "torch.cuda.current_stream().wait_stream(loading)", count=2)


def assert_computes_as_on_the_cpu(config, moves_first):
    """Only the weights are made on the side stream, so the race is found only if theirs are followed."""
    from torchao import quantization

    torch.manual_seed(0)
    layers = [torch.nn.Linear(32, 32, bias=False) for _ in range(2)]
    model, x = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1]), torch.randn(4, 32)
    quantize = partial(quantization.quantize_, config=getattr(quantization, config)())
    quantize(reference := copy.deepcopy(model))
    expected, on_device, loading = reference(x), x.cuda(), torch.cuda.Stream()
    with torch.cuda.stream(loading):
        if moves_first:
            quantize(model.to("cuda"))
        else:
            quantize(model)
            model.to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(loading)
    assert all(layer.weight.is_cuda and layer.weight.qdata.is_cuda for layer in layers)
    torch.testing.assert_close(model(on_device).cpu(), expected)
    model.to("cpu")
    assert all(layer.weight.is_cpu and layer.weight.qdata.is_cpu for layer in layers)
    torch.testing.assert_close(model(x), expected)


def declare(name, config, moves_first):
    @case(RELEASE, name=f"{name}_{'on_the_device' if moves_first else 'then_moved'}", plant=NO_WAIT)
    def use():
        assert_computes_as_on_the_cpu(config, moves_first)


for moves_first in False, True:
    declare("int8_weights", "Int8WeightOnlyConfig", moves_first)
    declare("int8_activations", "Int8DynamicActivationInt8WeightConfig", moves_first)
    declare("float8_weights", "Float8WeightOnlyConfig", moves_first)
# Its `to` drops `non_blocking`, so after a mere move there is no wait that could be missing.
declare("intx_weights", "IntxWeightOnlyConfig", moves_first=True)
