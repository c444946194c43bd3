"""Headless Chromium, for the tests and for scripts/picture."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars"
)


def run(page, *flags):
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file = Path(folder, "page.html")
        file.write_text(page, encoding="utf-8")
        command = [CHROMIUM, *_FLAGS.split(), *as_root, f"--user-data-dir={folder}/profile", *flags, file.as_uri()]
        return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True).stdout


def measure(frames, function):
    """What a JavaScript function of a document returns for each (page, width, colour scheme), in one start."""
    host = "".join(
        f'<iframe style="width:{width}px;border:0;color-scheme:{scheme}" srcdoc="{html.escape(page)}"></iframe>'
        for page, width, scheme in frames
    )
    script = f"""onload = () => {{
        const documents = [...document.querySelectorAll("iframe")].map(frame => frame.contentDocument);
        document.body.textContent = JSON.stringify(documents.map({function}));
    }}"""
    dumped = run(f'<!doctype html><meta charset="utf-8"><script>{script}</script><body>{host}', "--dump-dom")
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dumped, re.DOTALL)[1]))
