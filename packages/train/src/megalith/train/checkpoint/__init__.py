"""Reads and writes what a run keeps on disk: its folder, its checkpoints and its exported model."""
