kind: cuda
device_pattern: 'RTX 5060 Ti$'
capacity: 16GiB
peak_tflops: {fp32: 23.73, bf16: 47.38, fp16: 47.38, fp8: 94.84}
