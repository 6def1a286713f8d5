"""Layers in plain PyTorch, for any device, with the parameter names of Transformer Engine's."""
