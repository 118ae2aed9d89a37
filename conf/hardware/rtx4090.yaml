kind: cuda
device_pattern: 'RTX 4090$'
capacity: 24GiB
peak_tflops: {fp32: 82.6, bf16: 165.2, fp16: 165.2, fp8: 330.3}
