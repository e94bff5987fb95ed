"""Checkpoints in a git object store of our own, outside the workspace.

A snapshot is a git tree of two entries. `files` is what git can hold. `notes` is the rest: the
folders, the modes other than 644 and 755, the inodes of files with hard links, and the paths that
were left out. The user's own repository is only ever asked which files it ignores.
"""
