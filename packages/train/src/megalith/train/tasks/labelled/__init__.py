"""What the tasks with a head share: classification, tagging and question answering."""
