"""Runtimes: what gives effects their time, randomness and concurrency."""
