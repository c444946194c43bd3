"""A report's records, the rules' pages, and its forms as text, HTML and JSON. Nothing here imports torch."""
