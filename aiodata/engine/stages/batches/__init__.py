"""The stages that make batches, and slice them."""
