"""PyTorch's cuDNN switches. Setting one is a hint, which changes nothing."""

enabled = True
benchmark = False
deterministic = True
allow_tf32 = False
