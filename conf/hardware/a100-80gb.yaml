kind: cuda
device_pattern: 'A100.*80GB'
capacity: 80GiB
peak_tflops: {fp32: 19.5, bf16: 312, fp16: 312}
