"""Boxes on images, and charts."""
