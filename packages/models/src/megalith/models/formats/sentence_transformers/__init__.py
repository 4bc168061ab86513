"""The files that sentence-transformers keeps beside a Hugging Face model, for embedding models and rerankers."""
