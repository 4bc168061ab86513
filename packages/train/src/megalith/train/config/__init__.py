"""The typed run config. Its YAML form is Megalith's native format."""
