# A Transformers Trainer run on Gaudi2: 5 epochs of 245 steps, at a rate that falls linearly from the first.
# Its model and data were not published. `lexp export --format trainer_state` writes its kind of log.
name: trainer_epochs
method: full
batch: 40
global_batch: 40
epochs: 5
lr: 1.0e-5
schedule: linear
warmup: 0
weight_decay: 0
log_every: 10
data: {train_size: 9800, eval_size: 200}
