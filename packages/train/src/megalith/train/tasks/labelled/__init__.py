"""What the tasks that train a head share: reading, framing and scoring labelled texts."""
