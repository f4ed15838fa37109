"""Linear algebra. LAPACK factorises on the host, and the gradients are ordinary ops."""
