"""Files and folders on a disk."""
