"""Convolution, attention and recurrence as whole matrix products.

A GPU's program has too little scratch memory to multiply tiles of its own, as the CPU's does. There
these layers go through the device's `matmul`, with elementwise and row kernels in between.
"""
