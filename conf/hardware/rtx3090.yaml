kind: cuda
device_pattern: 'RTX 3090$'
capacity: 24GiB
peak_tflops: {fp32: 35.6, bf16: 71, fp16: 71}
