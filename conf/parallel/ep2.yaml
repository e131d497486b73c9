expert: 2
