kind: cuda
device_pattern: '\bL40S$'
capacity: 48GB  # Not GiB: error correction takes the rest.
peak_tflops: {fp32: 91.6, bf16: 362.05, fp16: 362.05, fp8: 733}
