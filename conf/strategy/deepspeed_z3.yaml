# ZeRO-3: the replicas divide the weights too.
engine: deepspeed
stage: 3
