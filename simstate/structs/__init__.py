"""Actors, articulations, links, fields and parameters: named views of buffers."""
