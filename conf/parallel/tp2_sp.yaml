tensor: 2
sequence: true
