"""Audits tiny models of five libraries, and judges every finding, pass and fix with plain torch code.

``examples.py`` and ``hugging_face.py`` build the models, ``oracle.py`` judges the reports, and ``__main__.py`` counts.
"""
