"""`Agent`, which joins the core to the default features and back ends."""
