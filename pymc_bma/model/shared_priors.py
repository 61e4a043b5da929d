"""Bambi scales its default priors from the formula, even those of parameters that models share.

An intercept's prior widens with every predictor, and a group intercept's scale follows it. The
Bayes factor for a term then also pays for those wider priors.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from pymc_bma.core.evidence import Evidence
from pymc_bma.model.bambi_model import BambiModel, is_bambi, name_of

SCALED_PRIORS = "scaled_priors"
"""The attribute of a fit that holds `describe_scaling`."""


def describe_scaling(spec: Any) -> str:
    """JSON rows of a term's name, what makes it the same parameter, and whether Bambi scaled it."""
    return json.dumps([[name_of(term), key, _is_scaled(term)] for key, term in _terms(spec)])


def unequal_prior_notes(fits: Mapping[str, Evidence]) -> list[str]:
    """A warning for a printed result, if Bambi gave a shared parameter different priors."""
    priors, scaled = defaultdict(set), set()
    for fit in fits.values():
        # Files of format 1 do not say which priors are defaults. Nearly all are.
        rows = json.loads(fit.stored.attrs.get(SCALED_PRIORS, "null"))
        for name, key, is_scaled in rows or [(name, name, True) for name in fit.priors]:
            priors[name, key].add(fit.priors[name].removesuffix(" at the predictors' means"))
            scaled |= {(name, key)} if is_scaled else set()
    unequal = dict.fromkeys(key[0] for key, own in priors.items() if len(own) > 1 and key in scaled)
    if not unequal:
        return []
    return [
        f"Bambi scaled the priors of {', '.join(map(repr, unequal))} differently in these models, "
        "which moves the Bayes factors. To make them equal, use `fit(equal_priors(models))`."
    ]


def equal_priors(models: Mapping[str, Any] | Sequence[Any]) -> Any:
    """Copies of Bambi models in which each shared parameter has one prior.

    A prior that you set is kept, and replaces the defaults of the other models. Otherwise the
    default of the model with the fewest terms is used. Models of different responses, links or
    families share nothing.

    Parameters
    ----------
    models
        By name or in a list, as for `fit`. They are not changed. Any that are not Bambi's are
        passed on as they are.

    Returns
    -------
    dict or list
        In the form given.

    Examples
    --------
    >>> import bambi as bmb, pymc_bma as bma
    >>> crime = bma.load_dataset("uscrime")
    >>> models = bma.equal_priors({f: bmb.Model(f, crime) for f in ("y ~ 1", "y ~ Ed")})
    >>> len({str(model.parameters["mu"].terms["Intercept"].prior) for model in models.values()})
    1
    """
    named = dict(models) if isinstance(models, Mapping) else dict(enumerate(models))
    copies = {name: BambiModel.of(model).spec for name, model in named.items() if is_bambi(model)}
    shared = defaultdict(list)
    for spec in sorted(copies.values(), key=lambda spec: len(list(_terms(spec)))):
        for key, term in _terms(spec):
            shared[key].append(term)
    for terms in shared.values():
        chosen = [term for term in terms if not _is_scaled(term)]
        if len({str(term.prior) for term in chosen}) > 1 and len(chosen) < len(terms):
            raise ValueError(
                f"You gave {terms[0].name!r} different priors, so it is unclear which the other "
                "models should have. Set it in all of them."
            )
        prior = deepcopy((chosen or terms)[0].prior)
        prior.auto_scale = False
        for term in filter(_is_scaled, terms):
            term.prior = deepcopy(prior)
    for spec in copies.values():
        spec.build()
    return named | copies if isinstance(models, Mapping) else list((named | copies).values())


def _terms(spec: Any) -> Iterator[tuple[str, Any]]:
    """The terms whose priors Bambi scales, each with a key that is equal for the same parameter."""
    parent = spec.family.likelihood.parent
    component = spec.conditional_parameters[parent]
    # Bambi scales these two families alike, and their coefficients mean the same.
    family = "gaussian" if spec.family.name == "t" else spec.family.name
    meaning = [
        spec.response_term.name,
        family,
        spec.family.link[parent].name,
        spec.center_predictors,
    ]
    intercept = [component.intercept_term] if component.intercept_term else []
    for term in (
        *intercept,
        *component.common_terms.values(),
        *component.group_specific_terms.values(),
    ):
        slope = getattr(term.term, "expr", term.term)
        yield json.dumps([*meaning, term.name, getattr(slope, "labels", None)]), term


def _is_scaled(term: Any) -> bool:
    return bool(term.prior.auto_scale)
