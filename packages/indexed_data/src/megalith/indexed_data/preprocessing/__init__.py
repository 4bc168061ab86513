"""Turns the documents of a corpus into an indexed dataset."""
