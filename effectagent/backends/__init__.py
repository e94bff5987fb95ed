"""What speaks to the outside: runtimes, providers, stores, protocols and people's files."""
