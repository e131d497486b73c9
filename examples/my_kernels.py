"""A patch with a bug, for the tutorial: a "fused" layer that adds its bias on top of the one that is there."""


def apply(model):
    layer = model.transformer.h[1].mlp.c_proj
    layer.register_forward_hook(lambda _layer, _inputs, output: output + layer.bias)
