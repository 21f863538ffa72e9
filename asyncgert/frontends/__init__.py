"""Readers of other systems' models."""

from asyncgert.frontends.onnx_loader import load_onnx

__all__ = ["load_onnx"]
