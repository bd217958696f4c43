"""One converter for each family of models."""
