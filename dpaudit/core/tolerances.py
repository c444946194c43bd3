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

# ---- ops/: one operation on the CPU and on the GPU -------------------------------------------------------------------

TF32_EPS = 2.0**-10  # also float16's; a dtype with this machine epsilon or more counts as half precision
OP_HALF_ROUNDINGS = 4  # times eps; half-precision kernels accumulate in float32, and round once
OP_FULL_ROUNDINGS = 800  # times eps; float32 and float64 kernels round at each step of an algorithm

# Where an operation amplifies rounding, that is measured in float64, by noise on the inputs.
OP_HALF_NOISE_SHARE = 1 / 4  # of the tolerance, which makes it one rounding
OP_FULL_NOISE_SHARE = 1 / 25  # of the tolerance, which makes it the rounding of a few dozen steps
OP_NOISE_FACTOR = 4  # times the largest effect of three draws of that noise, as another draw may be larger
OP_CPU_ERROR_FACTOR = 8  # times the CPU's own error against float64; the GPU's formula may cancel somewhat worse

# A larger difference is still only lower internal precision if the devices agree in float64.
OP_FLOAT32_CONSTANT_ROUNDINGS = 8  # times float32's eps; what a float32 constant costs a float64 kernel
OP_FEWER_DIGITS_FACTOR = 30  # times the tolerance; a shorter formula loses a digit or so, and no more
OP_FEWER_DIGITS_LIMIT = 0.5  # and never half of the value
OP_FLOAT64_AGREEMENT = 1 / 100  # of the tolerance; in float64 a sound kernel is far closer than in its own dtype

MASKED_OUT = -9000  # absolute; attention masks are filled with -10000 or less, which bfloat16 rounds

# ---- dp/: a DataParallel call against one device ---------------------------------------------------------------------

DP_ZERO_WEIGHT = 1e-4  # absolute; a weight this small, such as a zero-initialised gate, hides the layers behind it
DP_REORDERED_GAP = 0.1  # rows count as reordered only if they are this far off in place; sorting can hide a small error
DP_SYNC_NORM_TOLERANCE = 0.02  # in a replica a synchronised batch norm uses another formula, as for ``eps``
DP_LOSS_WEIGHT_TOLERANCE = 1e-4  # at least, for the factors by which backward scales a loss, which are ratios of sums
DP_TIE_SHARE = 1e-2  # of the tolerance; a mean this close is right but for rounding, even if a maximum is closer

# Rounding is measured by a run with jitter: random noise on the inputs and on all that is computed from a weight.
DP_JITTER_FACTOR = 2  # its size, in roundings of one operation, so that it is not itself rounded away
DP_CHAOTIC_NOISE = 0.1  # an output that jitter moves by more than this can show no fault by its values,
DP_CHAOTIC_SHARE = 1 / 2  # if jitter also takes more than this share of its elements beyond the tolerance

# Intermediate values are compared through sketches, to find the line at fault.
DP_SKETCH_TOLERANCE_FACTOR = 2  # a sketch weights the elements' errors at random, which can enlarge their sum
DP_MAX_TRACE_NOISE = 0.02  # measured noise widens their tolerance up to this; with more, the wrong line would pass too

DP_GRADIENT_NOISE_FACTOR = 8  # a gradient is wrong only if it is off by this many times what jitter does to it
# A gradient far below the largest may be pure rounding, as that of an attention key's bias is.
DP_NEGLIGIBLE_GRADIENT = 1e-2  # of the largest; at most this much is added to each gradient's scale
DP_GRADIENT_FLOOR_FACTOR = 10  # times the tolerance, up to 1: the share of that which is added, less in finer formats

# An in-place update of a buffer is compared by its step, since a slow moving average hardly changes in one call.
DP_UPDATE_TOLERANCE_FACTOR = 10  # times the gradient tolerance; a step is a small difference of large values
DP_UPDATE_ROUNDING_FACTOR = 8  # times the dtype's eps, of the buffer's size; storing the result rounds away as much

# ---- distributed/: the ranks of a job against each other -------------------------------------------------------------

# How far the ranks' copies of a tensor may differ, as a share of its norm.
RANK_WEIGHT_TOLERANCE = 1e-5  # weights and reduced gradients; above the rounding of a sketch, on any mix of hardware
RANK_BUFFER_TOLERANCE = 1e-3  # buffers and clipping norms, whose reductions may round differently on each rank
RANK_ACTIVATION_TOLERANCE = 1e-2  # activations; covers bfloat16 kernels that round differently on each rank
SAME_LOSS_GRADIENT_TOLERANCE = 1e-4  # ranks whose gradients at a gather agree this well compute the same loss
DRIFT_GRACE_STEPS = 32  # a running job may average its weights itself within this many steps of their drifting apart

# The weight that backward gives each term of a loss.
TERM_WEIGHT_SPREAD = 1.001  # within one loss, terms weigh alike if the largest weight is this near the smallest
RANK_TERM_WEIGHT_TOLERANCE = 0.01  # between ranks; covers bfloat16
MATERIAL_BIAS = 1.1  # the ratio between two ranks' weights for a term, from which it is worth a warning
LAST_BATCH_BIAS = 2  # shards that differ by one sample end in batches of 2 and 1 at worst

# Samples that ranks share or repeat.
SETTLED_BATCHES = 16  # a running pass is judged after this many, by when it shows whether it feeds a model
BEYOND_CHANCE_BITS = 8  # repeats that all fall across two ranks, and none within one, do so once in 2**8 times
CHANCE_OVERLAP_FACTOR = 4  # an overlap must also be this many times what each rank's own repeats predict
SUSPECT_OVERLAP_SAMPLES = 4  # without repeats within a rank, this many shared samples are worth a warning
SUSPECT_OVERLAP_ONE_IN = 10  # if they are also one in this many; fewer may be duplicates in the dataset itself
SAME_SHUFFLE_ODDS = 5000  # the odds against two shuffles agreeing, from which they are taken to be the same one
FED_SHARE = 0.7  # a model that saw more of a pass's samples was trained on it all; a rank's slice is half at most
SHARDED_TWICE_SHARE = 0.6  # a rank whose share is divided again loads half of it at most, plus a rounded-up batch

TIMEOUT_SHARE = 0.9  # a rank that fails this far into a collective's timeout timed out; async calls start it earlier

# ---- compare/: a whole script on N devices against one ---------------------------------------------------------------


def half_the_digits(rounding: float) -> float:
    """Return the tolerance for tensors computed from equal weights, by sums whose terms come in another order."""
    return rounding**0.5


def is_recurring(times: int, steps: int) -> bool:
    """Return whether a slight gap in so many of the steps is a fault. Rounding crosses a kink only now and then."""
    return times > max(1, steps / 4)


FEW_ROUNDINGS = 8  # times the rounding of one operation; what a short computation such as an optimizer's update adds up

# A tensor much smaller than the rest is mostly what cancellation left, so a floor is added to its tolerance.
NOISE_FLOOR_SHARE = 1 / 20  # of the tolerance, times the norm of all tensors together
PEAK_SHARE = 1 / 10  # of the recent largest norm, if that is more: near a minimum the noise of the terms stays
PEAK_DECAY = 0.99  # for each step, so that an early spike is forgotten
FACTOR_BELOW_FLOOR = 1 / 64  # of the floor; down to here a tensor that is a clean multiple of the other still differs
FACTOR_HIDDEN_BY_FLOOR = 4  # times the floor; a tensor in which a factor changes less is no exception to that factor
PARALLEL_SINE = 3e-3  # two gradients at no more than this angle are multiples of each other, even in float32
SLIGHT_TENSOR_FACTOR = 5  # times the gradient tolerance; one activation that crosses a kink weighs more in one tensor
SLIGHT_TENSOR_LIMIT = 0.5  # but does not change half of it

STEPS_WITHOUT_OPTIMIZER = 32  # the runs keep their own weights through those, and after more, rounding may part them
CONTROL_SHARE = 1 / 50  # of a reshuffle's gap; a control that only moves two rows has at least this much of it

# Rounding is measured in the first steps: see compare/checks/rounding.py.
KINK_FACTOR = 5  # times the root of forward's largest noise; the layers' kinks add up, and twenty give about 4
LATER_NOISE_FACTOR = 4  # times that noise, in a step in which it is not measured; it grows as the weights do
GRADIENT_NOISE_FACTOR = 3  # times a gradient's measured noise, which is one sample of it
FRESH_ROUNDINGS = 4  # times the rounding of one operation; a result that is further off, after exact ones, has departed
NOISE_GROWTH = 16  # times the largest noise so far; one operation enlarges it no more, even a softmax

# In half precision, a gradient within its tolerance may be compared again in float32: see compare/rules/widened.py.
DOUBTFUL_ROUNDINGS = 2  # times the rounding of one operation; most correct scripts are within about one
DOUBTFUL_TENSOR_FACTOR = 2  # times as many in a single tensor, such as a small head's
DOUBTFUL_FLOOR = 1 / 16  # of the norm of all, is added to that tensor's, which may be what cancellation left
DOUBTFUL_SHARE = 1 / 4  # of an optimizer's steps, which must be further off than that
CONFIRMED_SHARE = 1 / 2  # of a gap in half precision; if less remains in float32, most of it was rounding
TURNED_GRADIENT_NORM = 1 / 4  # rounding can turn a deep model's gradient any way, but changes its norm by less

SAME_LOSS = 2e-6  # a mean of means against one mean, in float32
LOSS_OF_SAME_INPUTS = 1e-5  # losses further apart than this came from other samples, weights or state
SAME_NORM = 1e-6  # of one tensor on two ranks, which run the same kernels on it
SAME_SETTING = 1e-6  # a schedule is a few operations on Python floats
TERM_WEIGHT = 0.05  # a term's weight in the loss against the world size, where another fault has changed its value
EXACT_FACTOR = 0.01  # a factor against one that it should equal but for rounding
DEVICE_COUNT_FACTOR = 0.02  # a factor against the number of devices, with room for half precision and printed digits
NEVER_BELOW_RATE = 0.999  # a learning rate that is scaled on purpose never falls below one device's, but for rounding
HIGHEST_FLOOR = 1 / 2  # of the peak; a scaled rate that decays N times too fast seems to aim at 2/3 of it or more
SCHEDULE_PEAK_MARGIN = 0.02  # of the largest learning rate; a schedule's peak may lie between two steps
SCHEDULE_END_STEPS = 2  # of its mean decline, may be left at a schedule's last step, whose rate precedes the end
SCHEDULE_STRETCH = 0.2  # of the steps so far; an epoch of five steps or more is rounded by less
SCHEDULE_END_SHARE = 1 / 4  # of the way from the ranks' last rate to the reference's; a solo run's is nearer than this
UNREAD_SHARE = 1 / 4  # of a dataset; dropped last batches and shards of equal length lose less than this

# Initial weights that differ are as good if they could be another draw from the same distribution.
ENOUGH_FOR_SPREAD = 64  # elements, for a standard deviation and a correlation to mean something
SPREAD_ERRORS = 8  # the log ratio of two draws' standard deviations has a standard error of about 1 / sqrt(elements)
LEAST_SPREAD_GAP = 0.2  # of that log ratio; heavy tails move it even in a large tensor
SAME_DRAW_CORRELATION = 0.99  # above this it is the same draw, changed afterwards

# A metric may also differ by one unit of its last printed digit.
SAME_METRIC = 3e-5  # a float32 sum over an evaluation's batches, in another order
METRIC_ROUNDINGS = 3  # times the rounding of a coarser format
METRIC_WITH_LOCAL_STATISTICS = 0.1  # the ranks evaluate with BatchNorm statistics of their own, which `run` reports
SAME_MEAN_LOSS = 2e-5  # a reported training loss against the mean of the losses that went into backward
POOLED_METRIC = 1e-3  # a rank's own metric is excused if one that agrees has one device's value to this precision
TWO_DIGITS = 10  # units of the last digit; a smaller number, such as a momentum of 0.9, is near many others
ENOUGH_DIGITS = 1000  # units of the last digit; a smaller number may equal another by chance
CERTAIN_DIGITS = 1e6  # from here on, a number that works out from an evaluation's values needs no other proof
SAME_ARITHMETIC = 1e-6  # a reported number against the same few operations, done by us or in float32
SAME_TIMING = 1e-9  # a reported time against the difference of the same two readings
WHOLE_COUNT = 2e-3  # absolute; a rate times a duration is known to be a count only if it is this precise
RATE_MARGIN = 5  # times their rounding; two timings explain two rates only if those are this far apart
MOVED_DIGITS = 2.5  # units of the last digit; a memory figure may move by less from run to run, and by chance repeat
MOVED_SHARE = 5e-3  # likewise, of the number
PADDING_OUTLIER = 10  # a repeated sample's loss may be this many times the mean
MISCOUNT_RATIOS = 0.7, 1.4  # between these a ratio is nearer to 1 than to 2 or 1/2, the factors of two ranks

# Rows of the two runs are paired by their sums.
SAME_ROW_SUMS = 1e-3  # in the usual order; loose, as activations may be in half precision
SAME_SORTED_ROW_SUMS = 1e-4  # tighter after sorting, which brings any two sets of numbers close
BETTER_ROW_ORDER = 1 / 10  # of the usual order's error; another order must be clearly better

# ---- fit/: the error band of the memory that a job needs -------------------------------------------------------------

MEMORY_BELOW = 0.03  # under the peak of the requested bytes, which leaves out fragmentation and cuDNN's workspaces
MEMORY_ABOVE = 0.08  # over the replay's least limit; fragmentation moved that by up to 7.2% from an H100's own events
MEMORY_UNMEASURED = 0.04  # more, for several GPUs or other allocator settings, which were not checked on hardware
OVERHEAD_BELOW = 512 * 2**20  # absolute; the context is smaller on cards with fewer multiprocessors than an H100
OVERHEAD_ABOVE = 128 * 2**20  # absolute; it varied by this much between jobs, with the kernels that they load
NCCL_ABOVE = 2**30  # absolute; NCCL's buffers grow with peers and communicators, and only one rank was measured
