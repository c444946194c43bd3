"""Lets a process wait for another job without being taken for deadlocked. Does not import torch."""

import threading
import time

sleeps = 0  # of the main thread so far; the watchdog counts each as progress


def sleep(seconds: float) -> None:
    """Sleep while another job catches up, as the two runs of a comparison do for each other."""
    global sleeps
    if threading.current_thread() is threading.main_thread():
        sleeps += 1
    time.sleep(seconds)
