"""The engine's thresholds, each with its reason. A pair is a lower and an upper limit.

Work is counted in rough nanoseconds of one core, and log densities are in nats. Unless a source is
named, a value was chosen on the cases of the accuracy study, and a factor of two does little.
"""


class Work:
    """The budget of one model."""

    BUDGET = 7e10  # so that a hopeless model with a cheap density says so within two minutes
    LEAST_EVALUATIONS = 1e6  # a costly density gets this many instead, if that is more work
    USUAL_TOLERANCE = 0.01  # a finer one raises the budget with its inverse square,
    LARGEST_RAISE = 100  # up to this factor
    EFFORTS = 3  # each has four times the particles and climbs of the one before
    RETRY_SHARE = 0.3  # with less of the budget left, more effort could not finish
    FIRST_SHARE = (
        0.25  # the most for any step at the first effort; it doubles with each further one
    )
    # Each step may use this share of what is left, so the later ones always have some.
    TEMPERING_SHARE = 0.25
    SEARCHING_SHARE = 0.25
    ADAPTING_SHARE = 0.5
    MEASURING_SHARE = 0.6
    PER_CALL = 5e4  # the engine's own NumPy calls around each evaluation of a batch
    PER_GRADIENT = 2.5  # evaluations, as is usual for reverse-mode differentiation

    @staticmethod
    def of_mixture(components: int, dim: int) -> float:
        """A mixture's density at one point."""
        return components * (15 + 2 * dim + 0.05 * dim**2)

    @staticmethod
    def of_fitting(points: int, components: int, dim: int) -> float:
        """Fitting a mixture: a few steps of EM, each with some factorisations."""
        steps = 6 if components > 1 else 1
        return steps * (
            3 * points * Work.of_mixture(components, dim) + components * dim**3 / 3 + 3e5
        )

    @staticmethod
    def of_proposal(points: int, dim: int) -> float:
        """Fitting a warp, and single components with and without it."""
        return min(points, 4000) * dim * (1000 + 0.5 * dim) + 3 * dim**3 + 5e6


class Tempering:
    RUNS = 4  # enough for their spread to show a mode that only some of them find
    ESS_FRACTION = 0.4  # kept at each stage; the usual half costs more and gains nothing here
    STAGES = 2000  # a vague prior takes hundreds
    PARTICLES = (48, 256)  # few, since the runs only have to find the posterior
    CALLS_PER_BATCH = 3  # a batch may cost this many times the overhead of its call
    PARTICLES_WITHOUT_GRADIENT = (128, 512)  # a covariance must then come from positions alone,
    PARTICLES_PER_DIMENSION = 16  # which takes about this many
    POINTS_PER_COMPONENT = 20  # for each dimension; with fewer a mixture's components are noise
    GUESSED_PARTICLES = 128  # for each run, when a Gaussian guess stands in for tempering
    CHAINS_PER_RUN = 512  # more would make each chain too short to show drift
    FEW_DIMENSIONS = 30  # above this, random-walk jumps are nearly always rejected
    HAMILTONIAN_SWEEPS = (1, 3)  # at each stage
    RANDOM_WALK_SWEEPS = (3, 15)
    # Moves stop when the rank correlations with the values before them are below these.
    PRIOR_MEMORY = 0.7
    LIKELIHOOD_MEMORY = 0.5


class Support:
    """The search for points of positive density."""

    WORK = 1e9  # for plain prior draws: a window of a millionth of a cheap prior is found
    TRIES = 20  # prior draws for each particle, however costly they are
    BATCH_ENTRIES = 2**22  # 32 MiB
    DRAWS = 2000  # that are then sorted, widened or shrunk
    VECTORS = 4  # of each length, which are tried in order
    WIDENINGS = 24  # doublings of the prior's scale, up to ten million times
    TOGETHER = 0.3  # of the widened points leave with one sign in all coordinates
    SHRINKING = 30  # the largest log factor by which a draw is pulled towards zero
    WALKS = 40  # rounds of moves back towards the prior's mass,
    DROPPED = 0.1  # each of which replaces this share of the particles, if they lie far out


class Search:
    """The rounds of the search for modes."""

    WORK = 2e7  # for each kind of start, at the first effort: a tenth of a small model's fit
    PATIENT_WORK = 1e9  # how long to try for a second sight of the highest peak
    ROUNDS = 6  # each can add one more signal to a search for several periods
    SAME_HEIGHT = 0.5  # copies of a peak under a symmetry are known by their height alone
    LEAST_CLIMBS = 2
    MOST_CLIMBS = 80
    KNOWN_STARTS = 8  # climbs from the posterior points under the weakened prior
    # A hidden mode matters only if the prior costs it less than the misfit costs the other. Any
    # power below about 0.1 then removes the valley between them, and keeps the prior proper.
    WEAK_PRIOR = 0.01
    SCREENED = (100, 30_000)  # prior draws among which the starts are chosen,
    MIXTURE_SCREENING = 16  # and this many times more if a narrow bump gives no sign from afar
    PRIOR_DRAWS = (200, 2000)  # for the prior's scales and quantiles,
    DRAWN_ENTRIES = 3e4  # as far as this many numbers allow
    # A hierarchy's location is free of the data if its posterior has this much of its prior's sd.
    LOOSE_LOCATION = 0.3
    VAGUE_WIDTH = 30  # prior sds, the scale of the Cauchy prior that then stands in
    APART = 4  # posterior sds by which that must move a location to speak of another mode


class Climbing:
    ITERATIONS = 200
    USUAL_ITERATIONS = 50  # for every climb, even when the budget has ended
    FINISHERS = 16  # the highest climbs that are then unfinished go on
    MEMORY = (4, 12)  # pairs of L-BFGS; Nocedal and Wright (2006) advise 3 to 20
    FIRST_STEP = 0.1  # in units of the scale
    RADIUS = 2.0  # the longest step, in those units; it doubles whenever it held back a good one
    FLATTENING = 0.1  # of the slope that a step should remove: Wolfe's usual 0.9 is left
    CONVERGED = 3e-3  # a predicted gain below this,
    PATIENCE = 3  # this many times in a row, since it is too low until the scales are learned
    DIFFERENCE_STEP = 1e-5  # relative; large enough for the noise of a differential equation solver
    WORK_PER_PAIR = 4  # for each entry
    ALTERNATIONS = 3  # of hopping and climbing
    HOPPERS = 8  # conditioners that hop, besides the integers
    HOPS = 40  # in a row, at most
    HOP_TRIES = 8  # for each hop
    HOP_GAIN = 0.5  # a smaller one is not worth a climb


class Scan:
    COLUMNS = 200  # rugged coordinates are few and global, and the conditioners come first
    REACH = 9.2  # in log odds: all of the prior but a ten-thousandth at each end
    COARSE_POINTS = 48
    LEAST_WIGGLE = 0.05  # smaller ones hide no mass,
    ROUNDING = 1e-5  # and those below this share of the value may be single-precision rounding
    # Noise turns at two points in three. A grid is fine enough when it turns at under three in
    # seven, which leaves about eight points for each wave.
    WINDOW = 7
    CROWDED_TURNS = 3
    RUGGED_PEAKS = 8  # tempering and climbing find fewer by themselves
    MOST_POINTS = 1e6
    NEGLIGIBLE_SHARE = 0.01  # of the prior, which may stay unresolved,
    TAIL_WORK = 4e8  # once a line of the grid costs more than this
    BASES = 8  # lines through each grid: one has a phase within 45 degrees nine times in ten
    MAXIMA = 120  # climbed on each line
    FIRST_STEP = 4  # of those climbs, in grid spacings, so that they stay on their own peaks


class Peaks:
    """Laplace's approximations."""

    FIRST_WIDTH = 1e-5  # of the prior's scale
    WIDTH_ROUNDS = 4
    WIDTH_CHANGE = 30  # in one round, at most
    HESSIAN_STEP = 0.1  # in widths
    INTEGER_SD = 0.4  # so that most draws round to the peak's own value
    SAME_PEAK = 3  # a squared distance, beyond the dimension, within which climbs share a peak
    FREEDOM = 2  # degrees of freedom beyond the dimension: heavy tails at a steady cost
    DEPTH = 20  # below the highest, beyond two nats a dimension, at which a peak cannot matter
    WORK = 1e9
    COMPONENTS = (4, 1000)
    LEAST_MASS = 1e-5  # the wide part of the proposal covers lighter peaks
    EVENING = 0.8  # the power of their masses by which the peaks are weighted


class Missed:
    """Mass that a measured proposal does not reach."""

    BEYOND = 3.0  # it does not reach where the posterior is this far above it
    DEPTH = 30  # below the posterior's median, beyond three nats a dimension: too low to matter
    MASS = 0.004  # less than this would move the evidence by under half the usual tolerance
    PEAKS = 12  # weighed in one pass
    DRAWS_PER_PEAK = 300
    DRAWS = 1000  # kept from a missed mode
    LEAST_STRAYS = 10  # to which a distribution can be fitted
    ESS = 20  # with fewer, importance sampling may fall short,
    SHORTFALL = 3  # by about this much, beyond a quarter nat a dimension
    LAPLACE_DIMENSIONS = 200  # above this a Hessian costs much, and says little about the mass
    VALLEY = 3.0  # a dip that chains seldom cross
    TOLERANCE = 0.3  # for a mode that is measured apart
    PASSES = 4
    LEAST_SHARE = 0.1  # of the chains, for the lighter of the old and the new mass,
    OVERWHELMING = 8  # unless the new log mass is this much the larger


class Importance:
    COSTLY = 1.5e4  # from here, evaluations take longer than fitting proposals does
    DIMENSIONS = 25  # a fitted proposal's weights grow too uneven above this,
    INTEGERS = 3  # or with more integers
    # A covariance needs this effective sample. A batch has `BATCH` times as many points.
    LEAST_ESS = 20
    ESS_PER_DIMENSION = 10
    BATCH = 2.0
    STAGES = 120
    FREEDOM = 3  # at most, beyond the dimension, while tempering
    FITTED_POINTS = 4000
    POOL = 100_000  # points; a larger pool would not improve the fits
    TEST_SHARE = 0.25  # of the pool, held out to choose among fits
    FLATTENING = 2.0  # over the root of the dimension: about two sds of the log density
    WIDE_FREEDOM = 2.5  # beyond half the dimension
    # Of the close fit, the wide fit and the peaks.
    FIRST_SHARES = (0.3, 0.2, 0.5)
    LEAST_SHARES = (0.1, 0.15, 0.03)
    SHARE_STEPS = 10  # of EM
    FIRST_SAMPLE = 8  # times the least effective sample, from which a refit's variance is judged
    STALLED = 0.8  # two refits that leave this much of the variance
    MARGIN = 1.2  # so that the next batch is nearly always the last
    ESS_PER_DRAW = 0.4  # as from a good Markov chain
    KEPT_PER_DRAW = 100
    LARGEST_WEIGHT = 0.7  # no one draw may move the estimate by more tolerances than this
    VARIANCE = 3  # of the weights, above which Markov chains do better,
    RUGGED_VARIANCE = 100  # unless they cannot pass between the peaks
    PATIENCE = 50  # least effective samples, for each unit of that variance, before giving up
    DENSITIES_PER_DRAW = 6  # of the proposal, since the pool weighs each draw by all of them

    @staticmethod
    def components(dim: int) -> int:
        """As many as the least effective sample can shape."""
        return 3 if dim <= 4 else 2 if dim <= 8 else 1


class Adaptation:
    """Fitting the bridge's proposal."""

    ROUNDS = 16
    FIRST_STATES = 500  # that the first round's training chains visit,
    STATES_PER_DIMENSION = 8  # and as many more for each dimension
    FIRST_SWEEPS = (3, 24)
    STORED_ENTRIES = 1e7  # 80 MB of states in one round
    TEST_POINTS = 2000
    PILOT_DRAWS = 20_000  # from the proposal, for a round's estimate
    STUCK = 4  # a log weight this far above the others', beyond three sds, is hardly ever left
    STUCK_SHARE = 0.002  # of the held-out chains; more of them cost another round,
    STUCK_ROUNDS = 3  # but only so often
    PLAIN_VARIANCE = 0.3  # of the log weights, below which one component has seen all there is
    PLAIN_VARIANCE_PER_DIMENSION = 0.01
    RISE = 2.5  # standard errors by which the evidence must grow to count as rising,
    LOOSE_RISE = 1.3  # and fewer at twice the plain variance, where a tail is likelier
    LEAST_RISE = 0.005
    LEAST_DRIFT = 0.05  # of the chains' mean log density
    STALLED = 0.85  # a round that leaves this much of the variance
    WORTH_A_ROUND = 4  # measuring must cost this many rounds, or four times that after a stall
    FITTING_WORK = 2e7
    CALLS_PER_SWEEP = 20
    # Training chains see the density times a conditioner's tail probability to minus this power,
    # which is 30 times as much at the outermost knots.
    TAIL_POWER = 0.62
    TAIL_KNOTS = (0.002, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99, 0.998)


class Measuring:
    WARM_UP = 3  # sweeps, which tune the step to the final proposal
    LEAST_SWEEPS = 8  # so that early and late ones can be compared
    # Independent draws for each state of a chain. A close proposal needs few, and more than a
    # sweep's cost would not pay.
    FRESH_PER_VARIANCE = 5
    LEAST_FRESH = 0.25
    LEAST_DRAWS = 500
    AIM = 0.85  # of the tolerance, so that the batch after the pilot is nearly always the last
    GROWTH = 10  # of the run in one step, since a short pilot's error is itself uncertain
    HOPELESS_ERROR = 0.3  # if the whole budget would leave more, none of it is spent


class Checks:
    USABLE_ERROR = 0.1  # a tenth of a Bayes factor
    USABLE_TOLERANCES = 10  # or this many times the tolerance, if that is more
    ERRORS = 5  # standard errors that chance does not explain
    CONTRADICTION = 0.5  # between two estimates
    CEILING_MARGIN = 20
    LOWEST_PEAK = 0.01  # a climb that ended below this quantile of the draws has found nothing
    DOUBTFUL_MASS = 0.2  # that fewer than four searches reached
    STRAY_POINTS = 100  # explored points that are tried,
    STRAY_SHARE = 0.02  # of which this share may lie beyond an importance sampler's reach


class Moves:
    INTEGER_MOVES = 32  # in one sweep, at most


class Chains:
    FAIR = 0.5  # an acceptance rate of the proposal above which few local moves are needed
    DENSITIES_PER_SWEEP = 6  # of the mixture


class Mixtures:
    BLOCK_ENTRIES = 2**16


class Warping:
    CONDITIONERS = 8  # each adds two terms to every coordinate's regressions
