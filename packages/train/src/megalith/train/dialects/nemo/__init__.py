"""Translates the YAML files of NeMo 1.8 to 2.0 and of its Launcher. Each module has the table for one subject."""
