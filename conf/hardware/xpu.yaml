# Any Intel GPU. Set hardware.peak_tflops for an MFU, and hardware.capacity for a plan.
kind: xpu
