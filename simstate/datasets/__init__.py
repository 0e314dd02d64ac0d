"""Writes a recording's episodes as the data sets of other libraries."""
