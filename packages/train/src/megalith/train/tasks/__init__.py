"""The built-in tasks. Each is a folder that `config/registry.py` lists, and none imports another.

What several tasks need is in `shared/`, what the tasks with a head need is in `labelled/`, and what embedding models
and rerankers need is in `retrieval/`.
"""
