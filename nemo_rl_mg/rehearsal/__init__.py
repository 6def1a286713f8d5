"""Two steps of a recipe on a CPU, with a small model of the same architecture."""
