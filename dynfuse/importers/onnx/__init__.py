"""ONNX models to graphs."""

from dynfuse.importers.onnx.file import OnnxFile

__all__ = ["OnnxFile"]
