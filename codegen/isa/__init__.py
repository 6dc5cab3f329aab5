"""Instruction sets, as tables."""
