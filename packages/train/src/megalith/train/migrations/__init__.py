"""Everything that knows what earlier releases stored. No other part of train tells one release from another.

There have been two releases: 3083548, which these modules call the first release, and c52f3ea. A stored file is
upgraded here as it is read, so the rest of the code sees only today's form. Each format is written in its current
version alone.

These modules take and return plain data, since they sit below the classes that hold it.
"""
