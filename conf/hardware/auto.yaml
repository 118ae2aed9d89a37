# The first of CUDA, Apple and CPU that this machine has.
kind: auto
