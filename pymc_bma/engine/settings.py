"""The thresholds that several of the engine's modules share. The others lie beside their use.

Work is counted in rough nanoseconds of one core, and log densities are in nats. Unless a source is
named, a value was chosen on the cases of the accuracy study, and a factor of two does little.
"""


class Work:
    """Counted work, and each step's share of what is left of the budget."""

    USUAL_TOLERANCE = 0.01  # A finer one raises the budget with its inverse square.
    ADAPTING_SHARE = 0.5
    MEASURING_SHARE = 0.6
    PER_CALL = 5e4  # The engine's own NumPy calls around each evaluation of a batch.
    PER_GRADIENT = 2.5  # In evaluations, as is usual for reverse-mode differentiation.
    THREAD_TASK = 1e7  # A shorter task gains nothing from a thread.

    @staticmethod
    def of_mixture(components: int, dim: int) -> float:
        """A mixture's density at one point."""
        return components * (15 + 2 * dim + 0.05 * dim**2)

    @staticmethod
    def of_fitting(points: int, components: int, dim: int) -> float:
        """Fitting a mixture: a few steps of EM, each with some factorisations."""
        each = 3 * points * Work.of_mixture(components, dim) + components * dim**3 / 3 + 3e5
        return (6 if components > 1 else 1) * each

    @staticmethod
    def of_proposal(points: int, dim: int) -> float:
        """Fitting a transport map, and single components with and without it."""
        return min(points, 4000) * dim * (1000 + 0.5 * dim) + 3 * dim**3 + 5e6


class Tempering:
    RUNS = 4  # Enough for their spread to show a mode that only some of them find.
    PARTICLES = (48, 256)  # The fewest and the most. The runs only have to find the posterior.


class Search:
    ABOVE_TEMPERING = 10  # Tempering has failed if a mode lies this many nats above what it found.
    USUAL_ITERATIONS = 50  # Every start of the optimiser gets these, even past the budget.
    SHARE = 0.25  # Of the remaining budget, for the search for modes.
    WORK = 2e7  # Counted work for each kind of start, at first: a tenth of a small model's fit.
    ROUNDS = 6  # The most rounds. Each can add one more signal to a search for several periods.
    LEAST_GAIN = 0.5  # A new mode counts as higher if its log density is greater by this much.


class Scan:
    COLUMNS = 200  # The most coordinates that are scanned. Periods and the like come first.
    LEAST_WIGGLE = 0.05  # Smaller wiggles of the log likelihood hide no mass.
    NEGLIGIBLE_SHARE = 0.01  # The share of the prior that a scan may leave unresolved.
    # Scans of each grid, from different points. In 90% of cases one has a phase within 45°.
    BASES = 8


class MissedMass:
    """Limits for posterior mass that the proposal does not cover."""

    BEYOND = 3.0  # A point is not covered if its normalised log weight is above this.
    DEPTH = 30  # Points this far below the posterior's median, plus 3 * dim, cannot matter.
    MASS = 0.004  # A smaller share would move the evidence by under half the usual tolerance.
    MODES = 12  # The most modes that are weighed in one pass.
    DRAWS = 1000  # How many draws are kept from a missed mode.
    LEAST_STRAYS = 10  # The fewest points to which a distribution can be fitted.


class Importance:
    COSTLY = 1.5e4  # Above this work per point, evaluating takes longer than fitting proposals.
    DIMENSIONS = 25  # In more dimensions, a fitted proposal's weights grow too uneven.
    BATCH = 2.0  # The size of a batch, over the effective sample that a fit needs.
    FITTED_POINTS = 4000  # The most points to which a proposal is fitted.
    POOL = 100_000  # The most points that are kept. More would not improve the fits.

    @staticmethod
    def components(dim: int) -> int:
        """As many mixture components as the smallest effective sample can support."""
        return 3 if dim <= 4 else 2 if dim <= 8 else 1


class Checks:
    ERRORS = 5  # A gap of this many standard errors is not put down to chance.
    # Estimates that differ by this much, beyond their errors, contradict each other.
    CONTRADICTION = 0.5
    NEGLIGIBLE = 0.01  # A smaller discrepancy is no cause for alarm, however significant.
    OVERLAP = 50  # With fewer effective draws from the proposal, the error is itself unsure.


class Moves:
    INTEGER_MOVES = 32  # The most moves of integer coordinates in one sweep.
    FAIR = 0.5  # Above this acceptance rate of the proposal, every other sweep has local moves.
    CONDITIONERS = 8  # The most coordinates on which a transport map makes the others depend.
