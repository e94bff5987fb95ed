"""Features, each built from public names as a user's would be."""
