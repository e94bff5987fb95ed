"""Permission rules as people write them, and what is wrong with one that cannot match."""
