data: 2
pipeline: 2
