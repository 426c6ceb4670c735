"""What runs a plan: stages, their tasks and channels, and the iterator."""
