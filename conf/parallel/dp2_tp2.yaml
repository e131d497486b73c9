data: 2
tensor: 2
