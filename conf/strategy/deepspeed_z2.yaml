# ZeRO-2: the replicas divide the optimizer's state and the gradients.
engine: deepspeed
stage: 2
