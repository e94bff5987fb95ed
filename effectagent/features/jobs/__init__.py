"""Background jobs.

The log says which jobs are open, and only the session's writer adds to it. The tasks that do the
work are in memory. So an open job with no task tells of a crash: a subagent then goes on from its
own log, and a command is lost.
"""
