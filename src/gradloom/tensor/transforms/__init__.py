"""The function transforms behind `gl.func`."""
