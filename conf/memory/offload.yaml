# The least device memory: all that can wait on the host does.
recompute: [block]
offload: [activations, optimizer, master, gradients, weights]
