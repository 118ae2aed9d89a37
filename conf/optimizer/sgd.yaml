_target_: torch.optim.SGD
family: sgd
