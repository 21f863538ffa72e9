"""`backend="onnxruntime"`. Importing this folder does not import that library, which is an extra."""
