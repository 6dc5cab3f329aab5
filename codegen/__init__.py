"""Writes kernel units as C or OpenCL C."""
