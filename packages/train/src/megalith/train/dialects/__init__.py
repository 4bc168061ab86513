"""Reads settings in any dialect. Nothing outside this package knows a foreign spelling."""
