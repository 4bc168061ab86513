"""Translates native settings, NeMo's YAML and Megatron's flags into one `RunConfig`. `settings` is the entry point.

Nothing outside this package knows NeMo's or Megatron's spelling of a setting.
"""
