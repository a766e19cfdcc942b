"""The parts that models are composed of. Each describes itself, and then builds its forward."""
