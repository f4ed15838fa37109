"""PyTorch's own files: a pickle of the structure, with the elements of each storage beside it."""
