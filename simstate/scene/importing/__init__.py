"""From a model file or an `MjSpec` to a model that a scene can attach."""
