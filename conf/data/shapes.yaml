# Generated pictures of a coloured shape, with captions. It needs a vision encoder.
generator: shapes
train_size: 480
eval_size: 48
