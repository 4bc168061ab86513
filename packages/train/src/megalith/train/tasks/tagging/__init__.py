"""Tagging the words of a sentence."""
