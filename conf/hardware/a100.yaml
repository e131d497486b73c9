# Nodes of 8 A100 SXM with 80 GB, NVLink, and 200 Gb/s of InfiniBand for each GPU.
name: a100
memory_gb: 85
tflops: 312
float32_tflops: 19.5
memory_gb_per_s: 2039
intra_node_gb_per_s: 300
inter_node_gb_per_s: 25
