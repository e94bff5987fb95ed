"""`Agent`: a declaration with its code, and the operations on its sessions."""
