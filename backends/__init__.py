"""Compile, cache, allocate, launch and time a `Program`."""
