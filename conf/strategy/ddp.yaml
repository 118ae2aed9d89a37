# Each replica holds all its weights, and gradients are summed once a step.
engine: ddp
