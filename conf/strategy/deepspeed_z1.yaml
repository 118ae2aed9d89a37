# ZeRO-1: the replicas divide the optimizer's state.
engine: deepspeed
stage: 1
