"""The CPU backend: LLVM through llvmlite, explicit vectors and one thread pool."""
