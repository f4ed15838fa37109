"""Graph in, plan out: simplify, fuse, lower and plan memory."""
