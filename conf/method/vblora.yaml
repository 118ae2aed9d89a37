# Low-rank adapters assembled from one shared bank of vectors.
_target_: lexp.methods.adapter.Peft
args: {peft_type: VBLORA, r: 4, num_vectors: 256, vector_length: up to 256, target_modules: all-linear}
rates: {adam: 2.0e-3, sgd: 1.0}
