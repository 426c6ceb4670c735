"""The base class of the engine's stages, and what the stages of a pipeline share."""
