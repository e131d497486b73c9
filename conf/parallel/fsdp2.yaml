data: 2
zero: 3
