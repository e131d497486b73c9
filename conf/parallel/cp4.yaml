context: 4
