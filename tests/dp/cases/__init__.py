"""Small models that go wrong under nn.DataParallel, each with a mended twin; ``ok_*`` models only look suspicious.

``RULES`` holds the diagnoses that count as right and ``# culprit`` marks the line at fault. Both are model-labelled.
"""
