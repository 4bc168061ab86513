"""What several tasks need: reading tables, caching examples, validation sets, and generating text."""
