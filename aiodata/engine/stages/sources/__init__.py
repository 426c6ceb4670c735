"""The stages that have no input."""
