"""The compute back ends. This file imports nothing, since models are sized without torch."""
