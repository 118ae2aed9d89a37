# A Slurm job for each cell. lexp sets the nodes and GPUs from the cell's `nodes` and `devices`.
defaults:
  - submitit_slurm

timeout_min: 240
# So long before its time is up, a job takes a checkpoint and goes back into the queue, up to so many times.
signal_delay_s: 180
max_num_timeout: 20
stderr_to_stdout: true
additional_parameters:
  requeue: true
