"""The report: its records, the rules' pages, and its forms as text, HTML and JSON. Nothing here imports torch.

A *rule* is a kind of fault, with a page in ``pages/``. A *finding* is one occurrence of it. A *call* is a distinct kind
of call of a model, with its shapes. A *not checked* entry is a comparison that was left out. The *verdict* follows from
the findings and those entries.

A feature makes a finding with ``catalog.finding("non-batch-split", ...)``, and ``ignoring.py`` says whether the user
has accepted it. It ends up in the ``Results`` of ``records.py``, to which ``report.py`` adds the public methods.
``summary.py`` words the headline, ``terminal.py`` and ``html/`` render the rest, and ``json_format.py`` saves it and,
through ``decoding.py``, opens it again.
"""
