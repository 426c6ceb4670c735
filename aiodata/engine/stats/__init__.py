"""Measuring the stages, and reporting where the time goes."""
