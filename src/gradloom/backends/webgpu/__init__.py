"""WebGPU. So far only the printer, which holds the kernel language to what a GPU can run."""
