"""The values of ``NotChecked.code``. They are saved in reports, so a value keeps its meaning."""

SCRIPT_CUT_SHORT = "script-cut-short"  # the script failed, hung, or was ended by --steps or --quick
PROCESS_CUT_SHORT = "process-cut-short"  # some ranks, or a child process, did not reach their end
FULL_DISK = "full-disk"  # the temporary folder had no space left
TOO_LARGE = "too-large"  # the processes of a comparison cannot fit in this machine's memory
STAND_IN = "stand-in"  # other code ran in place of a kernel that exists only on a GPU

# Questions that one run leaves open, and that a comparison with one device answers.
PADDED_EVAL = "padded-eval"  # whether the samples that pad an evaluation count in its metrics
BIASED_MEAN = "biased-mean"  # whether the ranks' losses average to the global batch's
UNSYNCED_COPIES = "unsynced-copies"  # whether copies of a model that no wrapper joins are trained as one
