"""Typed run settings, which combinations are legal, and a cell's identity."""
