"""The tolerances and thresholds that decide verdicts, each with its reason. Does not import torch.

There is one heading for each folder. A tolerance is relative unless its comment says otherwise.
"""

from dataclasses import dataclass

# ---- Shared by the features ------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Precision:
    """The relative errors that rounding explains in one floating-point format."""

    rounding: float  # of one operation
    tolerance: float  # of a whole forward pass, whose errors add up
    gradient_tolerance: float  # wider, as a rounded activation can fall on the other side of a kink such as ReLU's


FLOAT64 = Precision(2**-52, 1e-9, 1e-6)
FLOAT32 = Precision(2**-23, 1e-4, 1e-2)
TEN_BITS = Precision(2**-11, 8e-3, 8e-2)  # float16 and TF32, which both have a mantissa of 10 bits
BFLOAT16 = Precision(2**-8, 5e-2, 2e-1)

ENOUGH_FOR_NORM = 16  # samples on each device, from which batch norm trains about as well as on the whole batch

# ---- core/numerics.py: comparing two tensors -------------------------------------------------------------------------

HUGE = 1e4  # absolute; a value this large is taken for a mask's fill value, which must not set the tensor's scale
MEAN_WITHOUT_FILL = HUGE / 100  # absolute; under this mean size, any fill values are too few to distort the scale

# Rounding is measured on one sample of the noise, so another sample may be somewhat larger.
NOISE_OUTLIER_FACTOR = 4  # a difference may have this many times the outliers of the measured noise
NOISE_SIZE_FACTOR = 8  # and its largest element may be this many times that of the noise

# A column of small values, such as scores beside pixel coordinates, is also judged on a scale of its own.
MAX_FEATURE_COLUMNS = 8  # an inner axis this short may hold different quantities; a longer one holds positions
COLUMN_CHECK_FROM = 1 / 100  # of the tolerance; tensors that are closer than this differ by rounding in every column
COLUMN_SCALE_FLOOR = 1 / 1000  # of the tensor's typical size; a smaller column is what cancellation left of zero
COLUMN_TOLERANCE_FACTOR = 10  # small values are often differences of large ones, and carry their rounding
COLUMN_WRONG_SHARE = 1 / 2  # rounding spoils few elements of a column, and a fault most of them

# ---- virtual/: virtual GPUs ------------------------------------------------------------------------------------------

# ---- ops/: one operation on the CPU and on the GPU -------------------------------------------------------------------

# ---- dp/: a DataParallel call against one device ---------------------------------------------------------------------

# ---- distributed/: the ranks of a job against each other -------------------------------------------------------------

# ---- compare/: a whole script on N devices against one ---------------------------------------------------------------
