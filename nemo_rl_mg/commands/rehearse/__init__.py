"""Two steps of a recipe, with a small model of the same architecture, on a CPU or on simulated or real GPUs."""
