"""From a recipe as written, a model and a machine to a resolved recipe, and whether that fits in memory."""
