tensor: 2
