"""Type checkers and editors read `signatures.pyi` in place of this file."""

TensorMethods = object
