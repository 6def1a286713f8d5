"""Holds the trainer to `transformers`, on a small random model with the config of a real one."""
