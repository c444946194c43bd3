"""The barrier of macOS: ``sandbox-exec`` with a profile that refuses writes and outgoing connections."""

from dpaudit.isolation.settings import Settings

SANDBOX_EXEC = "/usr/bin/sandbox-exec"


def sandbox_prefix(settings: Settings) -> list[str]:
    """Return the words to put before a command. Paths go in as parameters, so that they need no quoting."""
    parameters = {f"FOLDER_{index}": folder for index, folder in enumerate(settings.writable_folders)}
    folders = [f'(subpath (param "{name}"))' for name in parameters]
    rules = ["(version 1)", "(allow default)", "(deny file-write*)", '(allow file-write* (subpath "/dev"))']
    rules += [f"(allow file-write* {folder})" for folder in folders]
    if not settings.allow_network:
        # The ranks meet on loopback, at ports that nobody knows yet. inside/sockets.py guards the other ports.
        rules += ["(deny network-outbound)", '(allow network-outbound (remote ip "localhost:*"))']
        rules += [f"(allow network-outbound (remote unix-socket {folder}))" for folder in folders]
    definitions = [word for name, folder in parameters.items() for word in ("-D", f"{name}={folder}")]
    return [SANDBOX_EXEC, *definitions, "-p", "\n".join(rules)]
