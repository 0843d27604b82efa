import os
import time

PATIENCE = int(os.environ.get("LAB_PATIENCE", 90))  # Seconds. Only a failing test waits this long.


def until(condition, what, seconds=PATIENCE):
    """Wait for `condition()` to be true, and return its value. One that is costly, such as squeue, is asked less."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        if asked > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        cost = time.monotonic() - asked
        time.sleep(max(pause, min(20 * cost, 0.5)))
        pause = min(pause * 1.3, 0.2)
