"""Megatron-LM's command line, from version 2.0 on: a table for each subject."""
