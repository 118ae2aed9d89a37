# Weight decay is added to the gradient (L2), not decoupled as in adamw.
_target_: torch.optim.Adam
