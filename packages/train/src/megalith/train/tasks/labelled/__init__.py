"""What classification, tagging and question answering share."""
