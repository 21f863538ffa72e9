"""Real models, and onnxruntime as the oracle for them."""

import functools
import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

MINILM = "Xenova/all-MiniLM-L6-v2"
FOREST = Path(__file__).parent / "data/forest.onnx"  # scikit-learn's; see make_forest.py beside it


@functools.cache
def minilm_path(filename="onnx/model.onnx"):
    """Download one of MiniLM's files, or skip the test that wants it."""
    try:
        return Path(hf_hub_download(MINILM, filename))
    except Exception as error:
        pytest.skip(f"cannot download {filename} of {MINILM}: {error}")


def optimised_minilm(folder):
    """MiniLM as onnxruntime saves it, with operators of its own, and its weights as external data."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(Path(folder) / "optimised.onnx")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    onnxruntime.InferenceSession(minilm_path(), options, providers=["CPUExecutionProvider"])
    return Path(options.optimized_model_filepath)


def int8_minilm_path():
    return minilm_path("onnx/model_quantized.onnx")


def forest_feeds(rows, seed=0):
    return {"X": np.random.default_rng(seed).standard_normal((rows, 12), np.float32)}


def minilm_feeds(batch, length, seed=0):
    """Random tokens. Every text but the first ends in padding."""
    rng = np.random.default_rng(seed)
    lengths = np.append(length, rng.integers(1, length + 1, batch - 1))
    return {
        "input_ids": rng.integers(1000, 30000, (batch, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


def resnet50(seed=0):
    return _seeded("resnet50", seed)


def inception_v1(seed=0):
    return _seeded("inception_v1", seed)


def image_feeds(model, seed=0):
    """One random image for `resnet50` or `inception_v1`."""
    weights = {tensor.name for tensor in model.graph.initializer}
    [name] = (value.name for value in model.graph.input if value.name not in weights)
    return {name: np.random.default_rng(seed).standard_normal((1, 3, 224, 224), np.float32)}


def oracle(model, optimize=True, threads=1):
    """Return a function from feeds to outputs by name, as onnxruntime computes them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def _seeded(name, seed):
    """Give one of the weightless models in onnx's wheel random weights, and its logits as a second output.

    Probabilities over 1,000 classes are so small that any of them would pass an absolute tolerance.
    """
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, rng = model.graph, np.random.default_rng(seed)
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    shapes = {n.output[0]: tensors.pop(n.input[0]) for n in graph.node if n.op_type == "ConstantOfShape"}
    shapes |= {name: array.shape for name, array in tensors.items() if array.dtype == np.float32}
    positive = {node.input[i] for node in nodes if node.op_type == "BatchNormalization" for i in (1, 4)}
    gain = 1 if positive else 2  # Relu halves the variance, which ResNet's shortcuts make up for
    for weight, shape in shapes.items():
        fan_in = math.prod(shape[-3:]) if len(shape) == 4 and shape[0] > 1 else shape[-1]
        if weight in positive:
            tensors[weight] = rng.uniform(0.7, 1.2, shape).astype(np.float32)
        else:
            tensors[weight] = rng.standard_normal(shape, np.float32) * math.sqrt(gain / fan_in)

    given = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in given]
    logits = helper.make_tensor_value_info(nodes[-1].input[0], onnx.TensorProto.FLOAT, (1, 1000))
    weights = [numpy_helper.from_array(array, name) for name, array in tensors.items()]
    graph = helper.make_graph(nodes, name, inputs, [*graph.output, logits], weights)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)
