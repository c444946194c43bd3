"""What each Python process of an isolated run does to itself, before the script's first line. See ``startup.py``.

The barrier keeps the promise without any of this. These patches let scripts work behind it, and name the host that a
script asks for. They are the only ones:

- ``trackers.py``: Weights & Biases and MLflow ignore the server that the script names.
- ``sockets.py``: looking up another machine's name fails at once, and is recorded.
- ``renames.py``: ``os.rename`` works where an overlay would refuse it.
- ``file_functions.py``, only without overlays: Python's file functions go through ``private_view.py``.

Only the standard library is imported, as the interpreter may be another than dpaudit's own.
"""
