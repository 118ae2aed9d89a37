# Keep only each block's input, and run the block again for the backward pass.
recompute: [block]
