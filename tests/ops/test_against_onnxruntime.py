"""Each version of each operator, against onnxruntime. onnx's own cases cover only the newest."""

import functools
import itertools
import re
from collections import defaultdict

import numpy as np
import onnx
import pytest

from tests.models import oracle
from tests.ops.support import assert_same, node_cases, one_node, parse, run

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def positive(*shape):
    return rng.uniform(0.5, 2, shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def grid(**choices):
    """Every combination of attributes. None leaves one out."""
    for values in itertools.product(*choices.values()):
        yield {name: value for name, value in zip(choices, values, strict=True) if value is not None}


@functools.cache
def all_versions():
    found = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and not schema.deprecated:
            found[schema.name].add(max(schema.since_version, 7))
    return found


def versions(type, since=7, until=23):
    return sorted(version for version in all_versions()[type] if since <= version < until)


def at(type, opsets, *inputs, **options):
    """One node at each version of its operator within the range `opsets`."""
    return [(type, opset, inputs, options) for opset in versions(type, *opsets)]


ALL = (7, 23)


def reductions():
    x = normal(2, 3, 4)
    for name in "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare":
        type, switch = f"Reduce{name}", 13 if name == "Sum" else 18
        for data in abs(x), (abs(x) + 1).astype(np.int32), abs(x).astype(np.float64):
            if data.dtype == np.int32 and name.startswith("Log"):
                continue
            for attrs in grid(axes=[None, [1], [0, -1]], keepdims=[None, 0]):
                yield from at(type, (7, switch), data, **attrs)[-1:]
                axes = attrs.pop("axes", None)
                yield from at(type, (switch, 23), data, axes and ints(*axes), **attrs)[:1]
        yield from at(type, (7, switch), abs(x), axes=[2])
        yield from at(type, (switch, 23), abs(x), ints(), noop_with_empty_axes=1)
    for type in "Softmax", "LogSoftmax", "Hardmax":
        for attrs in grid(axis=[None, 0, 1, 2, -1]):
            yield from at(type, ALL, x * 50, **attrs)
    for type, attrs in itertools.product(["ArgMax", "ArgMin"], grid(axis=[None, 2], keepdims=[None, 0])):
        yield from at(type, ALL, x.round(), **attrs)
    for attrs in grid(axis=[None, 0, 1]):
        yield from at("TopK", (7, 10), x.round(), k=2, outputs=2, **attrs)
        yield from at("TopK", (10, 23), x.round(), ints(2), outputs=2, **attrs)
        yield from at("TopK", (11, 23), x.round(), ints(2), outputs=2, largest=0, **attrs)
    for attrs in grid(exclusive=[0, 1], reverse=[0, 1]):
        yield from at("CumSum", ALL, x, np.int64(-2), **attrs)
    for type in "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool":
        for data in x, normal(2, 3, 4, 5), normal(2, 3, 2, 3, 2):
            yield from at(type, (7, 22), data)


def elementwise():
    x, signed = normal(3, 4) * 3, ints(-7, -6, -1, 0, 1, 6, 7)
    unary = "Abs Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Round Selu"
    unary += " Shrink Sigmoid Sign Sin Softplus Softsign Tanh ThresholdedRelu Celu Reciprocal Sqrt Log"
    for type in f"{unary} Acos Asinh Atanh Cosh Tan IsNaN IsInf".split():
        for data in x, x * 100, np.float32(0.5), normal(0, 3):
            yield from at(type, ALL, data)
    for type, data in itertools.product(
        ["Elu", "Selu", "HardSigmoid", "LeakyRelu"], [x, x.astype(np.float16)]
    ):
        yield from at(type, ALL, data, alpha=0.25)
    for type in "Add", "Sub", "Mul", "Div", "Less", "Greater", "Pow", "Mod":
        yield from at(type, (12, 23), signed, ints(3))
        yield from at(type, (12, 23), signed[signed != 0], np.int64(-2))
    for exponent in 2, 3, 0.5, -1:
        yield from at("Pow", ALL, x, np.float32(exponent))
        yield from at("Pow", ALL, x[0], floats(exponent).reshape(1, 1))
    for type in "Max", "Min", "Sum", "Mean":
        yield from at(type, (8, 23), x[0], x, x[:, :1])
    for slope in normal(4), normal(3, 1), normal(1):
        yield from at("PRelu", ALL, normal(2, 3, 4), slope)
    for attrs in grid(min=[None, -1.0], max=[None, 1.0]):
        yield from at("Clip", (7, 11), x, **attrs)
    for to in 1, 6, 7, 9, 10, 11:
        yield from at("Cast", ALL, x, to=to)
    yield from at("Cast", (9, 23), np.array(["1.5", "-2e3", "INF", "NaN"], object), to=1)
    yield from at("Cast", (9, 23), np.array(["15", "-2"], object), to=7)
    yield from at("Cast", (9, 23), signed, to=8)
    yield from at("Dropout", (7, 12), x, ratio=0.3)
    yield from at("Dropout", (12, 23), x, np.float32(0.3), outputs=2)
    yield from at("Mod", ALL, x, floats(-1.5), fmod=1)


def layout():
    x = normal(2, 1, 5, 1)
    for attrs in grid(axes=[None, [1], [3, 1]]):
        yield from at("Squeeze", (7, 13), x, **attrs)
    for axes in [0], [1, 4], [5, 0], [3, 1, 2]:
        yield from at("Unsqueeze", (7, 13), x, axes=axes)
        yield from at("Unsqueeze", (13, 23), x, ints(*axes))
    for axis in 0, 2, 4, -1:
        yield from at("Flatten", (11, 23), x, axis=axis)
    yield from at("Slice", (7, 10), x, starts=[1, -4], ends=[9, -1], axes=[0, 2])
    for start, end, step in itertools.product([-9, -2, 1, 9], [-(2**63), -2, 3, 2**62], [-2, 1]):
        yield from at("Slice", (13, 23), x, ints(start), ints(end), ints(2), ints(step))
    yield from at("Split", (7, 13), x, axis=2, split=[4, 1], outputs=2)
    yield from at("Split", (7, 18), x, outputs=2)
    x = normal(2, 4, 4, 6)
    for mode, pads in itertools.product(
        ["constant", "reflect", "edge"], [[0, 0, 1, 2, 0, 0, 3, 1], [0, 0, -1, 2, 0, 0, 1, -2]]
    ):
        yield from at("Pad", (7, 11), x, pads=pads, mode=mode, value=1.5)
        yield from at("Pad", (11, 23), x, ints(*pads), np.float32(1.5), mode=mode)
    for type in "DepthToSpace", "SpaceToDepth":
        yield from at(type, ALL, x, blocksize=2)
    yield from at("Tile", ALL, x, ints(1, 2, 0, 3))
    yield from at("Expand", ALL, x[:, :1], ints(3, 1, 2, 1, 1))
    for axis in 0, 1, -1:
        indices = rng.permuted(np.broadcast_to(np.arange(4), (4, 4)), axis=1)
        indices = indices.T if axis == 0 else indices
        yield from at("Gather", ALL, x, ints(-1, 0).reshape(2, 1), axis=axis)
        yield from at("GatherElements", ALL, normal(5, 6), indices[:3, :2], axis=axis)
        yield from at("Scatter", ALL, normal(5, 6), indices, normal(4, 4), axis=axis)
        yield from at("ScatterElements", ALL, normal(5, 6), indices, normal(4, 4), axis=axis)
        yield from at("OneHot", (11, 23), ints(0, -1, 7, 2), np.int64(4), floats(2, 5), axis=axis)
        yield from at("Compress", (11, 23), x, np.array([False, True]), axis=axis)
    for attrs in grid(axis=[None, 0, 1], sorted=[0, 1]):
        yield from at("Unique", ALL, floats(2, 1, 2, 0, 1, 0, 2, 1, 2).reshape(3, 3), outputs=4, **attrs)
    yield from at("OneHot", (9, 11), ints(0, 3, 7, 2), np.int64(4), floats(2, 5))
    yield from at("NonZero", ALL, x > 0)
    yield from at("ReverseSequence", ALL, x, ints(3, 1), batch_axis=0, time_axis=1)


def linear_algebra():
    for a, b in [
        ((3,), (3,)),
        ((2, 4, 3), (3, 5)),
        ((2, 4, 3), (3,)),
        ((2, 1, 4, 3), (5, 3, 2)),
        ((2, 3, 0), (0, 4)),
    ]:
        yield from at("MatMul", ALL, normal(*a), normal(*b))
    for attrs in grid(alpha=[None, 0.5], beta=[None, 2.0], transA=[0, 1], transB=[0, 1]):
        yield from at("Gemm", ALL, normal(3, 3), normal(3, 3), normal(3, 1), **attrs)
    quantized = rng.integers(0, 255, (3, 4), np.uint8)
    yield from at("DequantizeLinear", ALL, quantized, np.float32(0.1), np.uint8(128))
    yield from at("DequantizeLinear", ALL, quantized.astype(np.int32), floats(0.1))
    yield from at("QuantizeLinear", ALL, normal(3, 4) * 9, np.float32(0.1), np.int8(3))
    yield from at("QuantizeLinear", ALL, normal(3, 4) * 9, np.float32(0.1))
    for axis in 0, 1:
        size = quantized.shape[axis]
        yield from at("DequantizeLinear", (13, 23), quantized, positive(size), quantized[0, :size], axis=axis)
        yield from at(
            "QuantizeLinear", (13, 23), normal(3, 4), positive(size), quantized[0, :size], axis=axis
        )
    yield from at("MatMulInteger", ALL, quantized, quantized.T.copy(), np.uint8(3), quantized[:, 0].copy())
    yield from at(
        "MatMulInteger", ALL, np.full((2, 1, 3001), 255, np.uint8), np.full((3001, 2), 253, np.uint8)
    )
    for data in normal(3, 4), positive(3), np.zeros(3, np.float32):
        yield from at("DynamicQuantizeLinear", ALL, data, outputs=3)


def normalizations():
    x = normal(2, 6, 4, 5)
    yield from at("BatchNormalization", ALL, x, normal(6), normal(6), normal(6), positive(6), momentum=0.5)
    yield from at("BatchNormalization", ALL, normal(3, 6), normal(6), normal(6), normal(6), positive(6))
    yield from at("BatchNormalization", (7, 9), x, *positive(4, 6, 4, 5), spatial=0)
    yield from at("InstanceNormalization", ALL, x, normal(6), normal(6), epsilon=0.1)
    yield from at("GroupNormalization", ALL, x, normal(6), normal(6), num_groups=3)
    yield from at("MeanVarianceNormalization", ALL, x)
    for axis in 1, -1:
        yield from at("LayerNormalization", ALL, x, *normal(2, *x.shape[axis:]), axis=axis, outputs=3)
    for attrs in grid(axis=[None, 1], p=[None, 1]):
        yield from at("LpNormalization", (7, 22), x, **attrs)
    for size in 1, 3, 5:
        yield from at("LRN", ALL, x * 9, size=size, alpha=0.1, beta=0.6, bias=2.0)


def windows():
    x = normal(2, 4, 7, 8)
    paddings = [{}, {"pads": [1, 0, 2, 1]}, *grid(auto_pad=["SAME_UPPER", "SAME_LOWER", "VALID"])]
    for padding, strides in itertools.product(paddings, [[1, 1], [2, 3]]):
        window = {**padding, "strides": strides}
        for group, dilations in itertools.product(
            [1, 2, 4], [None, [2, 1]] if "auto_pad" not in padding else [None]
        ):
            options = {**window, "group": group, "dilations": dilations}
            yield from at("Conv", (7, 11), x, normal(8, 4 // group, 3, 3), normal(8), **options)
            yield from at("ConvTranspose", (7, 22), x, normal(4, 3, 3, 3), normal(3 * group), **options)
        window["kernel_shape"] = [3, 3]
        yield from at("MaxPool", ALL, x, **window)
        yield from at("LpPool", ALL, x, p=3, **window)
        for attrs in grid(storage_order=[0, 1], ceil_mode=[0, 1]):
            yield from at("MaxPool", (12, 22), x, outputs=2, **attrs, **window)
        for attrs in grid(count_include_pad=[0, 1], ceil_mode=[None, 1]):
            yield from at("AveragePool", (19 if "ceil_mode" in attrs else 7, 23), x, **attrs, **window)
    for shape in (9,), (4, 5, 3):
        data, kernel = normal(2, 3, *shape), [2] * len(shape)
        yield from at("Conv", ALL, data, normal(4, 3, *kernel), pads=[1] * 2 * len(shape))
        yield from at(
            "ConvTranspose", ALL, data, normal(3, 2, *kernel), strides=kernel, output_padding=[1] * len(shape)
        )
        yield from at("MaxPool", (10, 23), data, kernel_shape=kernel, dilations=kernel)
        yield from at("AveragePool", ALL, data, kernel_shape=kernel)
    yield from at("Conv", ALL, x, normal(5, 4, 1, 1), strides=[2, 2])
    yield from at("ConvTranspose", ALL, x, normal(4, 2, 3, 3), strides=[2, 2], output_shape=[14, 16])
    yield from at("ConvTranspose", ALL, x, normal(4, 2, 2, 2), strides=[3, 3], auto_pad="SAME_UPPER")
    yield from at("Conv", ALL, normal(2, 8, 150, 140), normal(4, 4, 3, 3), group=2)  # in several bands
    yield from at("Conv", ALL, x[:0], normal(5, 4, 3, 3))
    yield from at("MaxPool", ALL, x[:0], kernel_shape=[2, 2])
    yield from at("MaxPool", (12, 22), (x * 30).astype(np.int8), kernel_shape=[2, 2], pads=[1, 1, 1, 1])
    regions = floats(0, 0, 5, 6, 1.5, 2, 4, 3).reshape(2, 4)
    for attrs in grid(sampling_ratio=[0, 2], spatial_scale=[1.0, 0.5]):
        yield from at("RoiAlign", (10, 22), x, regions, ints(1, 0), output_height=2, output_width=3, **attrs)
    for attrs in grid(padding_mode=["zeros", "border", "reflection"], align_corners=[0, 1]):
        yield from at("GridSample", (16, 22), x, normal(2, 3, 3, 2), **attrs)


def resizing():
    x, nothing = normal(1, 2, 5, 6), floats()
    for mode, scales in itertools.product(
        ["nearest", "linear"], [(2, 3), (1.5, 2.6), (0.6, 0.5), (0.7, 1.7)]
    ):
        factors = floats(1, 1, *scales)
        if min(scales) >= 1:
            yield from at("Upsample", (7, 9), x, scales=factors.tolist(), mode=mode)
            yield from at("Upsample", (9, 10), x, factors, mode=mode)
        yield from at("Resize", (10, 11), x, factors, mode=mode)
    for attrs in grid(
        mode=["nearest", "linear", "cubic"],
        coordinate_transformation_mode=[None, "asymmetric", "align_corners", "pytorch_half_pixel"],
        nearest_mode=[None, "floor", "ceil", "round_prefer_ceil"],
    ):
        if attrs["mode"] == "nearest" or "nearest_mode" not in attrs:
            yield from at("Resize", (11, 13), x, nothing, floats(1, 1, 2, 0.5), **attrs)
            yield from at("Resize", (11, 13), x, nothing, nothing, ints(1, 2, 3, 9), **attrs)
            yield from at("Resize", (13, 23), x, None, None, ints(1, 2, 8, 4), **attrs)
    yield from at(
        "Resize",
        (11, 13),
        x,
        nothing,
        floats(1, 1, 2, 0.5),
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    )


def recurrences():
    for (type, gates, states), direction in itertools.product(
        [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)], ["forward", "reverse", "bidirectional"]
    ):
        sides = 1 + (direction == "bidirectional")
        required = normal(5, 3, 2), normal(sides, gates * 4, 2), normal(sides, gates * 4, 4) / 2
        optional = normal(sides, gates * 8), np.array([5, 2, 3], np.int32), *normal(states, sides, 3, 4)
        options = {"hidden_size": 4, "direction": direction, "outputs": 1 + states}
        activations = {"RNN": ["Relu"], "GRU": ["HardSigmoid", "Softsign"]}.get(
            type, ["HardSigmoid", "Softsign", "Tanh"]
        )
        yield from at(type, ALL, *required, **options)
        yield from at(type, ALL, *required, *optional, **options)
        yield from at(type, ALL, *required, clip=0.5, **options)
        parameters = {} if type == "RNN" else {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4, 0.6]}
        yield from at(type, ALL, *required, activations=activations * sides, **parameters, **options)
        if type == "GRU":
            yield from at(type, ALL, *required, *optional, linear_before_reset=1, **options)
        if type == "LSTM":
            yield from at(type, ALL, *required, *optional, normal(sides, 12), input_forget=1, **options)
            yield from at(type, ALL, *required, *optional, normal(sides, 12), **options)


FAMILIES = [reductions, elementwise, layout, linear_algebra, normalizations, windows, resizing, recurrences]
SWEEP = defaultdict(list)
for case in itertools.chain.from_iterable(family() for family in FAMILIES):
    SWEEP[case[0]].append(case)


@pytest.mark.parametrize("type", SWEEP)
def test_attributes_at_each_version(type):
    for _, opset, inputs, options in SWEEP[type]:
        model, feeds = one_node(type, opset, *inputs, **options)
        print(onnx.printer.to_text(model))  # the last one printed is the one that failed
        is_half = any(value.dtype == np.float16 for value in feeds.values())
        assert_same(run(model, feeds), oracle(model, optimize=False)(feeds), rtol=2e-3 if is_half else 1e-4)


# Cases on which onnxruntime is no oracle.
NOT_COMPARABLE = [
    "bernoulli|training_dropout",  # random
    "FLOAT8",  # it returns their bytes
    "averagepool_1d_dilations_same",  # it ignores dilation when it pads
    "mvn_zero_variance",  # it leaves out the definition's epsilon
    "scatter.*_mean",  # it takes a reduction that the old opset lacks for no reduction
]


@pytest.mark.long
def test_onnx_cases_at_each_older_version():
    """Run each of onnx's one-node cases under every older opset at which onnxruntime accepts it."""
    compared = []
    for case, feeds, _ in node_cases():
        [node, *others] = case.model.graph.node
        if others or node.domain or re.search("|".join(NOT_COMPARABLE), case.name):
            continue
        for opset in versions(node.op_type, until=case.model.opset_import[0].version):
            imports = [onnx.helper.make_opsetid("", opset)]
            model = onnx.helper.make_model(case.model.graph, opset_imports=imports, ir_version=10)
            try:
                expected = oracle(model, optimize=False)(feeds)
            except Exception:
                continue
            print(case.name, opset)
            assert_same(run(model, feeds), expected, rtol=2e-3, atol=1e-3 if node.op_type == "DFT" else 1e-5)
            compared.append(node.op_type)
    assert len(compared) > 1500
    assert len(set(compared)) > 130


@pytest.mark.parametrize("position", [-2, 0, 1, 2])
def test_sequence_insert(position):
    model = parse("""g (float[1] a, float[2] b, int64 at) => (seq(float[N]) y) {
        s = SequenceConstruct(a, a)  y = SequenceInsert(s, b, at)
    }""")
    feeds = {"a": normal(1), "b": normal(2), "at": np.array(position)}
    assert_same(run(model, feeds), oracle(model)(feeds))


def test_a_classifier_with_labelled_probabilities():
    model = parse("""g (float[N, 2] x) => (string[N] label, seq(map(string, float)) odds) {
        label, scores = ai.onnx.ml.LinearClassifier<
            coefficients = [1.0, -1.0, 0.5, 2.0], intercepts = [0.0, 0.5],
            classlabels_strings = ["no", "yes"], post_transform = "SOFTMAX">(x)
        odds = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(scores)
    }""")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    feeds = {"x": normal(4, 2)}
    actual, expected = run(model, feeds), oracle(model)(feeds)
    assert_same(actual["label"], expected["label"])
    assert actual["odds"] == [pytest.approx(row, rel=1e-4) for row in expected["odds"]]


@pytest.mark.parametrize(("parts", "onesided"), [((), 1), ((), 0), ((1,), 1), ((2,), 0)])
@pytest.mark.parametrize(("window", "length"), [(positive(8), None), (None, 8), (positive(10), 10)])
def test_stft(parts, onesided, window, length):
    model, feeds = one_node("STFT", 17, normal(12, 31, *parts), 3, window, length, onesided=onesided)
    assert_same(run(model, feeds), oracle(model)(feeds), atol=1e-4)
