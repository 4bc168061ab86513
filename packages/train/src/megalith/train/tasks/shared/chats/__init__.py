"""Reads conversations from tables and tokenizes them, for every task that trains or scores answers."""
