"""Comparing models: training them alike, and telling their differences from chance."""
