"""Scoring detections: matching them to labels, and the figures that follow from the matches."""
