"""This machine: its files, its shell, and the text files that people write."""
