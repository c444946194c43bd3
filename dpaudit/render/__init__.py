"""Reports as text, HTML and JSON. Nothing here imports torch."""
