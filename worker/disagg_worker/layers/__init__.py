"""The layers that models are composed of. Each is a description that builds its forward."""
