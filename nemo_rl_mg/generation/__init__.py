"""Engines that sample, the workers that hold them, and the episodes that they play."""
