"""The stages that pass elements on unchanged, and pace or count them."""
