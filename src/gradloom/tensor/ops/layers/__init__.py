"""The ops behind `nn.functional`."""
