"""Sessions on Temporal, which decides where and when they step. The store holds the rest."""
