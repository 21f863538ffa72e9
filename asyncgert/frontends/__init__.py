"""Ways in from other systems: ONNX models and PyTorch programs."""
