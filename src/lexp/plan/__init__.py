"""Predict a cell's memory and FLOPs with no weights, and choose among settings by that."""
