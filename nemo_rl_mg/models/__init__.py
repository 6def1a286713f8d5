"""Hugging Face models as Megatron models, and back. What checks a recipe against its model imports without torch."""
