"""Every public source, transform and writer, beside the plain code that it replaces."""
