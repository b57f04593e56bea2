"""Validation: from weights and a split to scores and pictures."""
