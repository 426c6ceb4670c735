"""A user's function: what the plan knows of it, and the limits and retries of its calls."""
