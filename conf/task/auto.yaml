# generate if the model can, else forward
name: auto
