# A few learned Fourier coefficients of each update, starting from zero.
_target_: lexp.methods.adapter.Peft
args: {peft_type: FOURIERFT, n_frequency: 1000, scaling: 150, init_weights: true, target_modules: all-linear}
rates: {adam: 2.0e-2, sgd: 10.0}
