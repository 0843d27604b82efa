import time

PATIENCE = 90  # Seconds. Only a failing test waits this long.


def until(condition, what, seconds=PATIENCE):
    """Wait for `condition()` to be true, and return its value."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.2)
    return value
