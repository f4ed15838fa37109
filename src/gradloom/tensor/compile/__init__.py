"""`gl.compile`: trace a function once, then replay it from native code."""
