"""Training batches: their order, the plan of their augmentation, and its renderers for the host and the device."""
