"""The stages that have several inputs."""
