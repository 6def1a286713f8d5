"""Layers in plain PyTorch, for any device, whose checkpoints Transformer Engine's layers can load."""
