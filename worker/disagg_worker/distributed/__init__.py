"""Connections and collectives among one worker's ranks."""
