"""`Tensor`, autograd, `compile` and the ops."""
