"""Everything that knows what earlier releases stored."""
