# One process on one device, and ddp on more.
name: auto
