"""The kernel language, and every kernel, written once for all devices."""
