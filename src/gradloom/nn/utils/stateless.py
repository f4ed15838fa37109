"""The older home of `gl.func.functional_call`."""

from gradloom.nn.stateless import functional_call

__all__ = ["functional_call"]
