"""What runs in a cell's process: the LightningModule and its assembly."""
