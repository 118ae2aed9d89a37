"""What a cell leaves on disk, and what its figures mean."""
