"""Reading ONNX files. Importing this folder does not import `onnx`, which is an extra."""
