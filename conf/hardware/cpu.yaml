# Its peak rate is measured.
kind: cpu
