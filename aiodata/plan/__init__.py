"""The plan: frozen nodes that declare what they are."""
