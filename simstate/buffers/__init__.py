"""Views of flat buffers, and the one masked write."""
