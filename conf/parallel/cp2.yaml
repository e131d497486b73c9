context: 2
