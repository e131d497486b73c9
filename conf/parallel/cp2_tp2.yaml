context: 2
tensor: 2
