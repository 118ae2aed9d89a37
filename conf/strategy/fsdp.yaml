# FSDP2: the replicas divide the weights and the optimizer's state.
engine: fsdp
