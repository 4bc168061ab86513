"""The typed config of a run. Each field's docstring is its entry in docs/options.md."""
