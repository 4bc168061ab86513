"""WordPiece, BPE and SentencePiece tokenizers behind one interface."""
