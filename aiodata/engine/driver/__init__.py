"""Runs operators and sources, and keeps the engine out of their sight."""
