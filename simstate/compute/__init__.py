"""How torch and Warp share a device: tensors, launches, streams and graphs."""
