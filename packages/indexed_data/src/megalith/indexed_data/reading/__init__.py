"""Reads users' files: corpora, tables, lines of text, CoNLL and SQuAD's JSON."""
