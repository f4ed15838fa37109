"""Deferred execution: ops are recorded, and run as one plan when a value is needed."""
