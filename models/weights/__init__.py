"""Finding weights, reading them, and carrying them into another model."""
