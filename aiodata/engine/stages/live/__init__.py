"""The sources that give each element only once, and follow it until it is finished."""
