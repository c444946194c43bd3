"""How dpaudit has changed this process's pace, so that it is not taken for the script's. Does not import torch."""

import threading
import time

sleeps = 0  # of the main thread so far; the watchdog counts each as progress
is_quick = False  # --quick shortens this process
has_jumped = False  # --quick has moved the script on, so it takes fewer steps than it has planned
is_condition_due = False  # --quick expects the script's code to take another branch in this step


def sleep(seconds: float) -> None:
    """Sleep while another job catches up, as the two runs of a comparison do for each other."""
    global sleeps
    if threading.current_thread() is threading.main_thread():
        sleeps += 1
    time.sleep(seconds)
