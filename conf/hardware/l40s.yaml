# Nodes of 8 L40S on PCIe 4, and 200 Gb/s for each node.
name: l40s
memory_gb: 48
tflops: 362
float32_tflops: 91.6
memory_gb_per_s: 864
intra_node_gb_per_s: 32
inter_node_gb_per_s: 3.1
