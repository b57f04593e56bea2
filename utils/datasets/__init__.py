"""Datasets: the data YAML, the label formats, and samples for training and validation."""
