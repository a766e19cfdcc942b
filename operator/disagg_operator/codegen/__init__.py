"""Generates the CRDs and docs/configuration.md from the spec's classes."""
