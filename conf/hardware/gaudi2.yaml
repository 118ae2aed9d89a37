# lexp has no fp8 products on Gaudi, so its fp8 rate is left out.
kind: hpu
device_pattern: '(?i)gaudi ?2$'
capacity: 96GiB
peak_tflops: {bf16: 432, fp16: 432}
