"""`asymyolo check-gpu`. Each check returns a line for the report, or raises."""
