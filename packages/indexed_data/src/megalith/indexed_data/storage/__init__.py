"""Reads files by ranges, whether they are on a disk or in object storage."""
