"""What a device is, how fast it can go, and how much of its memory is in use."""
