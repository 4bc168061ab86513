"""Distillation from a frozen teacher, which `teacher` adds to pretraining, chat, classification and tagging."""
