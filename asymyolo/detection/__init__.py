"""Detection: from a source of images to a run folder."""
