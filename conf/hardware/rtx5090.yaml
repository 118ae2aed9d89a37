kind: cuda
device_pattern: 'RTX 5090$'
capacity: 32GiB
peak_tflops: {fp32: 104.8, bf16: 209.5, fp16: 209.5, fp8: 419}
