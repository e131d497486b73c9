name: inductor
