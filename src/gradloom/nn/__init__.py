"""Layers and losses."""

from gradloom._exports import gather

__all__ = gather("gradloom.nn", globals())
