import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import asyncgert as ag
from tests.ops.support import parse, run

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90387606\n"


def weighted():
    model = parse("g (float[64] x) => (float[64] y) { y = Add(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.arange(64, dtype=np.float32), "w"))
    return model


def assert_works(source):
    assert run(source, {"x": [1] * 64})["y"].tolist() == list(range(1, 65))


@pytest.fixture
def path(tmp_path):
    """A model whose weights are in `weights.bin` beside it."""
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(weighted(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def point_at(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("name", ["model.onnx", "model.json", "model.textproto", "model"])
def test_the_extension_does_not_matter(tmp_path, name):
    (tmp_path / name).write_bytes(weighted().SerializeToString())
    assert_works(tmp_path / name)
    assert_works(str(tmp_path / name))


def test_a_proto_is_left_unchanged_and_is_not_shared():
    proto = weighted()
    model = ag.load_onnx(proto)
    assert proto == weighted()
    proto.Clear()
    assert_works(model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (b"", "is empty"),
        (b"<html>404</html>", "not an ONNX model"),
    ],
)
def test_a_file_that_is_no_model(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ag.ModelError, match=rf"model\.onnx .*{message}"):
        ag.load_onnx(path)


def test_a_file_cut_off_anywhere(path):
    content = weighted().SerializeToString()
    unused_opset = onnx.ModelProto(opset_import=weighted().opset_import[1:]).ByteSize()
    for length in range(1, len(content) - unused_opset):
        path.write_bytes(content[:length])
        with pytest.raises(ag.ModelError, match="truncated"):
            ag.load_onnx(path)


def test_a_damaged_byte_anywhere_gives_a_model_error_or_a_graph(path):
    content = parse("""g (float[2] x, bool c) => (float[2] y) <float[2] w = {1, 2}> {
        k = Constant<value = float[2] {1, 2}>()
        y = If(c) <then_branch = a () => (float[2] r) { r = Concat<axis = 0>(k, w) },
                   else_branch = b () => (float[2] r) { r = Einsum<equation = "i">(x) }>
    }""").SerializeToString()
    refused = 0
    for position in range(len(content)):
        for flip in 1, 8, 128:
            path.write_bytes(content[:position] + bytes([content[position] ^ flip]) + content[position + 1 :])
            try:
                ag.lower(ag.load_onnx(path))
            except ag.ModelError:
                refused += 1
    assert refused > len(content)


def test_a_source_that_is_no_file(tmp_path):
    for source, message in (tmp_path / "nope", "No such file"), (tmp_path, "directory"), (b"", "not bytes"):
        with pytest.raises(ag.ModelError, match=message):
            ag.load_onnx(source)


def test_a_tensor_with_too_few_bytes():
    model = weighted()
    model.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(ag.ModelError, match="tensor 'w' is corrupt"):
        ag.load_onnx(model)


def test_external_data_is_found_from_any_directory(path, monkeypatch):
    assert_works(path)
    monkeypatch.chdir(path.parent)
    assert_works("model.onnx")


def test_external_data_in_a_hugging_face_cache(path, tmp_path):
    (tmp_path / "blobs").mkdir()
    for index, file in enumerate(list(path.parent.iterdir())):
        file.rename(tmp_path / "blobs" / str(index))
        file.symlink_to(f"../blobs/{index}")
    assert_works(path)


@pytest.mark.parametrize(
    "location", ["../private.bin", "{tmp_path}/private.bin", "link.bin", "up/private.bin"]
)
def test_external_data_outside_the_folder_is_refused(path, tmp_path, location):
    private = (path.parent / "weights.bin").rename(tmp_path / "private.bin")
    (path.parent / "link.bin").symlink_to(private)
    (path.parent / "up").symlink_to(tmp_path)
    point_at(path, location=location.format(tmp_path=tmp_path))
    with pytest.raises(ag.ModelError, match="outside the model's folder"):
        ag.load_onnx(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path.parent / "weights.bin").unlink(), r"weights\.bin is missing"),
        (
            lambda path: (path.parent / "weights.bin").write_bytes(LFS_POINTER),
            "truncated, or a Git LFS pointer",
        ),
        (lambda path: point_at(path, length=str(2**60)), "that file has 256"),
        (lambda path: point_at(path, offset="soon"), "corrupt"),
        (lambda path: point_at(path, offset="8", length="0"), "bytes 8 to 264, but that file has 256"),
    ],
)
def test_damaged_external_data(path, damage, message):
    damage(path)
    with pytest.raises(ag.ModelError, match=message):
        ag.load_onnx(path)


def test_external_data_needs_a_path(path):
    with pytest.raises(ag.ModelError, match="Pass the model's path"):
        ag.load_onnx(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize("type", ["FLOAT", "INT64", "FLOAT16", "INT4"])
def test_external_data_needs_no_length(path, type):
    code = getattr(onnx.TensorProto, type)
    model = parse("g () => (float[3] x, float[3] y) { x = Cast<to = 1>(a)  y = Cast<to = 1>(b) }", opset=21)
    with (path.parent / "weights.bin").open("wb") as file:
        for name, values in ("a", [1, 2, 3]), ("b", [4, 5, 6]):
            tensor = model.graph.initializer.add(name=name, data_type=code, dims=[3], data_location=1)
            tensor.external_data.add(key="location", value="weights.bin")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            array = np.array(values, onnx.helper.tensor_dtype_to_np_dtype(code))
            file.write(numpy_helper.from_array(array).raw_data)
    path.write_bytes(model.SerializeToString())
    assert [value.tolist() for value in run(path).values()] == [[1, 2, 3], [4, 5, 6]]


def test_too_much_external_data_is_refused_before_any_is_read(path):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].dims[0] = 2**36 + 1
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ag.ModelError, match="over the limit of 256 GiB"):
        ag.load_onnx(path)


def test_a_dimensions_name_that_is_not_utf8(path):
    content = parse("g (float[DDDD] x) => (float[2] y) { y = Relu(x) }").SerializeToString()
    path.write_bytes(content.replace(b"DDDD", "批次".encode("gbk")))
    with pytest.raises(ag.ModelError, match="not UTF-8"):
        ag.load_onnx(path)
