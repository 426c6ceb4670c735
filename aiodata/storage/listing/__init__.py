"""From the names, folders and patterns that a reader is given to the paths of files."""
