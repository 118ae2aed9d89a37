# One process on one device.
name: auto
