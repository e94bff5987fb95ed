"""Commands under bubblewrap, confined by the permission rules.

`policy` says what the rules mean for one path, `survey` finds the paths that differ from their
folder, and `arguments` turns those into mounts. `toolchains` and `git` say what commands need of
the user's own. `box` keeps what one sandbox's commands share, and `layer` puts it over `Shell`.
"""
