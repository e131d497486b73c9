data: 2
