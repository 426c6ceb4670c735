"""What AUTOTUNE chooses, and the limits that it keeps."""
