"""Running models: real, emulated and virtual devices."""
