"""Commands under bubblewrap, confined by the permission rules.

`policy` says what the rules mean for one path, and `survey` mounts the paths that differ from their
folder. `box` keeps what one sandbox's commands share, and `layer` puts it over `Shell`.
"""
