"""Formulas and tables to columns of numbers."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
from formulae.environment import Environment
from formulae.parser import ParseError, Parser
from formulae.resolver import Resolver, ResolverError
from formulae.scanner import ScanError, Scanner
from formulae.terms import Intercept, Model, Term

from pymc_bma.selection.regression.design import Design
from pymc_bma.selection.regression.tables import column_names, fitted_table, new_table

FUNCTIONS = {"np": np, "log": np.log, "exp": np.exp, "sqrt": np.sqrt}
MAX_LEVELS = 1_000
LEVELS_OF = re.compile(r"\b[CST]\(\s*([\w.]+|`[^`]*`)\s*[,)]")
QUOTED_OR_DOT = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|(?<![\w.])\.(?![\w.])""")


@dataclass(frozen=True, eq=False)
class Encoder:
    """Makes a fitted formula's columns from new rows, with the levels and scalings of the fit."""

    terms: tuple[Term, ...]
    offsets: tuple[Term, ...]
    response: Term
    numeric: dict[str, bool]
    levels: dict[str, pd.Index]

    def encode(self, data: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The predictors (row, column), the offset (row) and the number of trials (row)."""
        table = new_table(data, self.numeric, self.levels)
        with np.errstate(all="ignore"):
            x = [_finite(term.name, term.eval_new_data(table)) for term in self.terms]
            offsets = [_finite(term.name, term.eval_new_data(table)) for term in self.offsets]
        counted = self.response.kind == "proportion"
        trials = self.response.eval_new_data(table) if counted else np.ones(len(table))
        return np.hstack(x), _total(offsets, len(table)), np.asarray(trials, float)


def read_formula(
    formula: str, data: pd.DataFrame, missing: str, environment: Environment
) -> tuple[Design, Encoder]:
    """Evaluate a formula on a table. Terms come in order of degree, then as written."""
    if missing not in ("error", "drop"):
        raise ValueError(f"missing must be 'error' or 'drop', not {missing!r}.")
    columns = column_names(data)
    model = _parse(_expand_dot(formula, columns))
    environment = environment.with_outer_namespace(FUNCTIONS)
    wanted = sorted(model.var_names - {""})
    plain = {
        part.name
        for term in (model.response.term, *model.common_terms[1:])
        for part in term.components
        if not hasattr(part, "call")
    }
    # Inside a call, a name may also be one of the caller's own variables.
    used = [n for n in wanted if n in columns or n in plain or n not in environment.namespace]
    labels = {name.strip("`") for name in LEVELS_OF.findall(formula)}
    table = fitted_table(data, used, missing, labels)
    for name in plain:
        # Before formulae builds a column for each level of what may be an identifier.
        if table[name].dtype.kind not in "if" and (levels := table[name].nunique()) > MAX_LEVELS:
            raise ValueError(
                f"Column {name!r} has {levels} levels, and the limit is {MAX_LEVELS}. "
                "Leave it out, or convert it to numbers."
            )
    response = model.response.term
    try:
        with np.errstate(all="ignore"):
            model.eval(table, environment)
            model.response.set_type(table, environment)
            model.response.set_data()
    except KeyError as error:
        raise ValueError(f"The formula uses {error}, which is not defined.") from error

    terms = tuple(term for term in model.common_terms[1:] if term.kind != "offset")
    offsets = tuple(term for term in model.common_terms[1:] if term.kind == "offset")
    if not terms:
        raise ValueError(f"The formula {formula!r} has no terms to choose among.")
    if circular := [term.name for term in terms if term.name == response.name]:
        raise ValueError(f"The response {circular[0]!r} is also a predictor.")
    blocks = [_finite(term.name, term.data) for term in terms]
    y, trials = _response(response)
    design = Design(
        response=str(response.name),
        terms=tuple(term.name for term in terms),
        columns=tuple(label for term in terms for label in term.labels),
        starts=np.cumsum([0, *(block.shape[1] for block in blocks)]),
        x=np.hstack(blocks),
        y=y,
        offset=_total([_finite(term.name, term.data) for term in offsets], len(table)),
        trials=trials,
        categorical=response.kind == "categoric",
    )
    inputs = set().union(*(term.var_names for term in terms + offsets))
    if response.kind == "proportion":
        inputs.add(str(response.components[0].call.args[1]))
    numeric = {name: table[name].dtype.kind in "if" for name in used if name in inputs}
    coded = [name for name in numeric if name in labels or (name in plain and not numeric[name])]
    known = {name: pd.Index(table[name].unique().tolist()) for name in coded}
    return design, Encoder(terms, offsets, response, numeric, known)


def factors(encoder: Encoder) -> list[frozenset[str]]:
    """The variables that each term multiplies."""
    return [frozenset(part.name for part in term.components) for term in encoder.terms]


class _UnorderedResolver(Resolver):
    """Writes `b:a` as `a:b` as soon as it is formed, so that subtracting either removes both."""

    def __init__(self, expr: Any) -> None:
        super().__init__(expr)
        self.rank: dict[str, int] = {}

    def visitBinaryExpr(self, expr: Any) -> Any:
        result = super().visitBinaryExpr(expr)
        for term in getattr(result, "common_terms", [result]):
            if isinstance(term, Term):
                for part in term.components:
                    self.rank.setdefault(part.name, len(self.rank))
                term.components.sort(key=lambda part: self.rank[part.name])
        return result


def _parse(formula: str) -> Model:
    """The formula's distinct terms, with the intercept first."""
    try:
        model = _UnorderedResolver(Parser(Scanner(formula).scan()).parse()).resolve()
    except (ScanError, ParseError, ResolverError, IndexError, TypeError) as error:
        raise ValueError(
            f"Cannot read the formula {formula!r}: {error}. Put odd column names in `backticks`."
        ) from error
    except RecursionError:
        raise ValueError("The formula is too long to parse. Write 'y ~ .' instead.") from None
    if getattr(model, "response", None) is None:
        raise ValueError(f"The formula {formula!r} needs a response, as in 'y ~ a + b'.")
    if model.group_terms:
        raise ValueError("Group effects such as (1|g) are not supported. Use fit_choices.")
    if not any(isinstance(term, Intercept) for term in model.common_terms):
        raise ValueError("Every model has an intercept. Remove '0 +' or '- 1' from the formula.")
    # Copies, because formulae stores a factor's coding on parts that terms may share.
    terms = [Term(*deepcopy(t.components)) for t in model.common_terms if isinstance(t, Term)]
    distinct = {tuple(part.name for part in term.components): term for term in terms}
    ordered = sorted(distinct.values(), key=lambda term: len(term.components))
    intercept = Intercept()
    intercept.name = "`1`"  # formulae keys terms by name, and no column can have this one.
    return Model(intercept, *ordered, response=model.response)


def _expand_dot(formula: str, columns: Sequence[str]) -> str:
    """Replace `.` by every column that the response does not use."""
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'y ~ a + b', not {type(formula).__name__}.")

    def expand(match: re.Match[str]) -> str:
        if match[0] != ".":
            return match[0]
        taken = _parse(formula[: formula.rfind("~", 0, match.start()) + 1] + "1").var_names
        others = [name for name in columns if name not in taken]
        if not others or any("`" in name for name in others):
            raise ValueError("'.' needs other columns, and none with a backtick in its name.")
        # In groups, since the parser recurses once for each term of a flat sum.
        groups = (" + ".join(f"`{name}`" for name in group) for group in batched(others, 50))
        return "((" + ") + (".join(groups) + "))"

    return QUOTED_OR_DOT.sub(expand, formula)


def _finite(name: str, values: Any) -> np.ndarray:
    block = np.asarray(values, float).reshape(len(values), -1)
    if bad := np.count_nonzero(~np.isfinite(block).all(axis=1)):
        raise ValueError(f"{name!r} is infinite or undefined in {bad} of {len(block)} rows.")
    return block


def _total(offsets: Sequence[np.ndarray], rows: int) -> np.ndarray:
    return sum((offset[:, 0] for offset in offsets), np.zeros(rows))


def _response(term: Term) -> tuple[np.ndarray, np.ndarray]:
    """The response and the number of trials. Of two levels, the second is the success."""
    values = _finite(term.name, term.data)
    if term.kind == "proportion":
        return values[:, 0], values[:, 1]
    if values.shape[1] > (2 if term.kind == "categoric" else 1):
        raise ValueError(
            f"The response {term.name!r} has {values.shape[1]} levels or columns. It must be "
            "numbers, two levels, or one level named as in \"y['yes'] ~ x\"."
        )
    return values[:, -1], np.ones(len(values))
