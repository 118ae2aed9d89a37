# Random tokens that fill seq_len, for speed runs. An epoch is the run's steps, or 10.
generator: synthetic
