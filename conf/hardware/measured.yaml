name: measured
device: cpu
