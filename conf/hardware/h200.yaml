kind: cuda
device_pattern: '\bH200$'
capacity: 140GiB
peak_tflops: {fp32: 67, bf16: 989.4, fp16: 989.4, fp8: 1978.9}
