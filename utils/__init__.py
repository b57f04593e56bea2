"""Geometry, data, losses, metrics and pictures. Nothing here knows which head a model has."""

if __name__ == "utils":
    from asymyolo._checkout import alias

    alias(__name__)
