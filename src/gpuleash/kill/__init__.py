"""All that can do harm. Start with rule.py, and see docs/kill-rule.md for the same in words.

    rule.py          the decision on each process, from the next nine
    owner.py         whose a process is, and when that owner ended
    unmarked.py      the same first question, for a process that has no mark
    exempt.py        what is never signalled, and who may have the rest signalled
    in_use.py        what running work needs
    clients.py       whether running work is connected to a leftover
    claim.py         when another user's job ends that use
    orphans.py       what has lost its parent, and ReapAt=parent
    on_request.py    what `reap --orphans` means
    dead_ends.py     forks that can never go on

    timing.py        when each signal is due, from the next three
    activity.py      what counts as work
    family.py        which processes are one piece of work
    stop_request.py  whether its owner was asked to stop, or crashed

    chase.py         whether a SIGKILL that missed a process goes on to its new forks

    loop.py          scan, decide, signal, sleep
    signal.py        the only code that touches a leftover
    drain.py         the only code that changes a node's state

Only the last three do any I/O.
"""
