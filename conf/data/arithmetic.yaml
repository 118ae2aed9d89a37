# Generated word problems, few enough for a first look on a laptop.
generator: arithmetic
train_size: 40
eval_size: 16
