# Under ROCm, torch calls AMD's cards cuda.
kind: cuda
device_pattern: '\bMI300X\b'
capacity: 192GiB
peak_tflops: {fp32: 163.4, bf16: 1307.4, fp16: 1307.4}
