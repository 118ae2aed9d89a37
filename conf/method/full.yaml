# Every weight trains.
_target_: lexp.methods.full.Full
trains_base: true
rates: {adam: 2.0e-5, sgd: 0.02}
