tensor: 2
pipeline: 2
