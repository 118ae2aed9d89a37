# Weights in bf16 with no master copy. Adapters stay fp32.
dtype: bf16
