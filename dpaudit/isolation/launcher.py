"""The program that enters a run's barrier and then becomes the run's command, with the same process id.

    python -I -S launcher.py SETTINGS_FILE [COMMAND ...]

Without a command it only tries the barrier. If the barrier fails, the command never starts.
"""

import os
import signal
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))

from dpaudit.isolation.settings import BARRIER_ERROR, Settings, load_settings

BARRIER_FAILED, NOT_STARTED = 125, 127  # exit statuses, as `env` and the shells use them


def enter_barrier(settings: Settings) -> None:
    """Put this process, which must have a single thread, behind a Linux barrier. Exit if that fails.

    The barrier of macOS is a program of its own, which ``macos.py`` puts in front of the command.
    """
    if sys.platform == "linux":
        from dpaudit.isolation.linux.entry import enter

        try:
            enter(settings)
        except OSError as error:
            with open(settings.path(BARRIER_ERROR), "w", encoding="utf-8", errors="replace") as file:
                file.write(str(error))
            os._exit(BARRIER_FAILED)


def main(settings_file: str, *command: str) -> None:
    """Enter the barrier and become the command. Without a command, only test that the barrier works."""
    enter_barrier(load_settings(settings_file))
    if not command:
        return
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"dpaudit: cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(NOT_STARTED)


if __name__ == "__main__":
    main(*sys.argv[1:])
