"""NeMo 1.x's files, from 1.8 to 2.0, and its Launcher's: a table for each subject."""
