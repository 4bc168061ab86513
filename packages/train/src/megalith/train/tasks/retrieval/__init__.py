"""What embedding models and rerankers share: their files, their settings and their scores."""
