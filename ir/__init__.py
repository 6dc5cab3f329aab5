"""Tensors, components, graphs, kernel units, the kernel IR and `Program`: the data that the other layers share."""
