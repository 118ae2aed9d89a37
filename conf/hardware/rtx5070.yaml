kind: cuda
device_pattern: 'RTX 5070$'
capacity: 12GiB
peak_tflops: {fp32: 30.9, bf16: 61.7, fp16: 61.7, fp8: 123.5}
