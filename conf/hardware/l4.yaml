kind: cuda
device_pattern: '\bL4$'
capacity: 24GB  # Not GiB: error correction takes the rest.
peak_tflops: {fp32: 30.3, bf16: 121, fp16: 121, fp8: 242}
