"""Reads a file of predictions or references as rows, and writes JSON Lines."""
