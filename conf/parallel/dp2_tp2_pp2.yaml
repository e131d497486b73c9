data: 2
tensor: 2
pipeline: 2
