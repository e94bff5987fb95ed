"""A compaction, a kill and a resume, with no key and no network."""
