"""Moves slices of tensors from the ranks that hold them to those that need them. A sync and an export both do that.

It knows no model. Start at `plan`.
"""
