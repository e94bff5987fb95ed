"""The Agent Client Protocol, so that an editor is the interface."""
