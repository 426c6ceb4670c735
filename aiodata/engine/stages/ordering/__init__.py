"""The stages that decide which elements a worker gets, how often and in what order."""
