"""Networks: their YAMLs, blocks, weights and runtimes."""

if __name__ == "models":
    from asymyolo._checkout import alias

    alias(__name__)
