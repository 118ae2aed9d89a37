"""Lightning strategies: how the devices of a cell divide a step, and the model."""
