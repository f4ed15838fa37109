"""Types, shapes, strides, scalar formulas and nodes: plain data that every other layer shares."""
