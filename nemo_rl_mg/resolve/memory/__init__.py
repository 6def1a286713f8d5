"""A run's memory, worked out from the model's config.json alone. Nothing here imports torch."""
