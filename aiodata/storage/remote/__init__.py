"""Files and folders behind URLs."""
