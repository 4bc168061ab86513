"""Translates Megatron-LM's flags, from version 2.0 on. Each module has the table for one subject."""
