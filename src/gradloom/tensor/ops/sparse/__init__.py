"""Sparse tensors: coordinates and values, worked on with gathers and `index_add`."""
