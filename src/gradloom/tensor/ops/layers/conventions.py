"""Where the layers differ from PyTorch's on purpose. Each switch brings back PyTorch's way."""

# The mean of a class loss with no target that counts is NaN, not 0.
nan_without_targets = False
# In inference, `TransformerEncoder` zeroes padded positions when PyTorch's fast path would.
encoder_zeroes_padding = False
# `MultiheadAttention` reads the weights of `out_proj` and does not call it, so its hooks never run.
attention_skips_out_proj = False
