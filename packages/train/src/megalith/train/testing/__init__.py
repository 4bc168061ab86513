"""`megalith test`: runs a model on data, and scores it."""
