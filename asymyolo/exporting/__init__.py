"""Export: from a checkpoint to a file for another runtime, checked against torch."""
