"""Commands under bubblewrap, confined by the permission rules.

`policy` says what the rules mean for one path, `survey` finds the paths that differ from their
folder, and `arguments` turns those into mounts. `box` keeps what the commands of one sandbox
share, and `layer` puts it all over `Shell`.
"""
