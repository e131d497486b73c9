# Nodes of 8 H100 SXM, NVLink, and 400 Gb/s of InfiniBand for each GPU.
name: h100
memory_gb: 85
tflops: 989
float32_tflops: 67
memory_gb_per_s: 3350
intra_node_gb_per_s: 450
inter_node_gb_per_s: 50
