kind: cuda
device_pattern: 'RTX A6000$'
capacity: 48GiB
peak_tflops: {fp32: 38.7, bf16: 154.8, fp16: 154.8}
