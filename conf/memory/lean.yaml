# Recompute only what costs no matrix product.
recompute: [norm, swiglu]
