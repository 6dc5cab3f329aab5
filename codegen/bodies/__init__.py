"""Tile bodies: the arithmetic of each family, written once for every target."""
