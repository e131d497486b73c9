name: dataset
