"""Pictures of a scene, from a model of their own, so that drawing changes no result."""
