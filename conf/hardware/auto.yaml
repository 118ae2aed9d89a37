# The first of CUDA or ROCm, XPU, Gaudi, Apple and CPU that this machine has.
kind: auto
