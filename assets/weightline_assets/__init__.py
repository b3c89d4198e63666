"""Recipes as Dagster assets."""

SOURCES = "sources"
"""The last part of the key of a recipe's source files, which Dagster only observes."""
