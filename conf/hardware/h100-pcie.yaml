kind: cuda
device_pattern: 'H100 PCIe'
capacity: 80GiB
peak_tflops: {fp32: 51, bf16: 756, fp16: 756, fp8: 1513}
