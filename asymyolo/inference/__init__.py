"""From images to detections, for val, detect, the API and training alike."""
