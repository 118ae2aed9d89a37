kind: cuda
device_pattern: 'H100 (80GB HBM3|SXM)'
capacity: 80GiB
peak_tflops: {fp32: 67, bf16: 989.4, fp16: 989.4, fp8: 1978.9}
