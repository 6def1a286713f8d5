"""Advantages and losses, in plain PyTorch."""
