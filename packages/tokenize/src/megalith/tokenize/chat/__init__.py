"""Chat templates, and conversations as token ids."""
