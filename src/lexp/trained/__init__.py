"""Use what a cell trained: load it again, merge it, and caption images with it."""
