"""TFLite files. Integer operators give the same bits as LiteRT's reference kernels."""

from dynfuse.importers.tflite.file import TfliteFile

__all__ = ["TfliteFile"]
