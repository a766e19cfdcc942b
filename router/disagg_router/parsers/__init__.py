"""Reasoning and tool-call parsers for chat output."""
