"""New groups, against their distributions given the parameters."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests.conjugate import assert_moments
from tests.predictive.fixed import assert_joint, conditional, predict

GROUP, Y, A = np.arange(9) % 3, np.linspace(-1, 1, 9), np.array([-1.0, 0.25, 0.75])
NEW = np.array([3, 1, 5, 3])
SHARED = np.equal.outer(NEW, NEW) * (NEW > 2)


def with_effects(effects):
    with pm.Model(coords={"group": list("abc")}) as model:
        mean = effects(pm.Normal("m"), pm.HalfNormal("s"))[pm.Data("g", GROUP)]
        pm.Normal("y", pm.Deterministic("mu", mean), observed=Y)
    return model


# With m = 5 and s = 2: each effect's builder, and the fitted effect of group 1.
FORMS = {
    "centred": (lambda m, s: pm.Normal("a", m, s, dims="group"), 0.25),
    "shape": (lambda m, s: pm.Normal("a", m * np.ones(3), s, shape=3), 0.25),
    "non-centred": (lambda m, s: m + s * pm.Normal("a", shape=3), 5.5),
    "zero-sum": (lambda m, s: m + pm.ZeroSumNormal("a", s, dims="group"), 5.25),
    "less the mean": (lambda m, s: m + (a := pm.Normal("a", 0, s, shape=3)) - a.mean(), 5.25),
    "joint": (lambda m, s: pm.MvNormal("a", m * pt.ones(3), s**2 * np.eye(3)), 0.25),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_rows_of_a_new_group_share_its_effect(form):
    effects, fitted = FORMS[form]
    model, mean = with_effects(effects), np.where(NEW > 2, 5, fitted)
    drawn = predict(model, {"g": NEW}, m=5.0, a=A, new_groups="draw")["y"]
    assert_joint(drawn, mean, 4 * SHARED + np.eye(4))
    typical = predict(model, {"g": NEW}, m=5.0, a=A, new_groups="typical")["y"]
    assert_joint(typical, mean, np.eye(4))
    with pytest.raises(ValueError, match=r"'g'.*3 fitted groups.*new_groups"):
        predict(model, {"g": NEW}, a=A)


@pytest.mark.parametrize(
    ("effects", "expected", "location"),
    [
        (lambda m, s: pm.Gamma("a", m, s, shape=3), stats.gamma(2, scale=0.5), 1),
        (
            lambda m, s: pm.LogNormal("a", m, s / 8, shape=3),
            stats.lognorm(0.25, 0, np.e**2),
            np.e**2,
        ),
        (
            lambda m, s: pm.NormalMixture("a", [0.5, 0.5], pt.stack([0, m]), s, shape=3),
            stats.norm(1, np.sqrt(5)),
            1,
        ),
    ],
)
def test_other_priors(effects, expected, location):
    model, options = with_effects(effects), {"a": np.ones(3), "var_names": ["mu"]}
    assert_moments(
        predict(model, {"g": [3]}, new_groups="draw", **options)["mu"], *expected.stats()
    )
    assert_allclose(predict(model, {"g": [3]}, new_groups="typical", **options)["mu"], location)


def test_named_dimensions():
    with pm.Model(coords={"group": list("abc"), "row": range(9)}) as model:
        effect = pmd.Normal("a", 5, pmd.HalfNormal("s"), dims="group")
        mean = effect.isel(group=pmd.Data("g", GROUP, dims="row"))
        pmd.Normal("y", mean, 1, observed=pmd.Data("seen", Y, dims="row"), dims="row")
    drawn = predict(model, {"g": NEW}, a=A, new_groups="draw")["y"]
    assert_joint(drawn, np.where(NEW > 2, 5, 0.25), 4 * SHARED + np.eye(4))


@pytest.mark.parametrize("centred", [True, False])
def test_correlated_effects_as_many_as_the_groups(centred):
    factor, design = np.tril([[1, 0, 0], [0.5, 2, 0], [-1, 1, 1]]), np.vander(Y, 3)
    with pm.Model() as model:
        chol = pm.LKJCholeskyCov("L", n=3, eta=2, sd_dist=pm.HalfNormal.dist())[0]
        if centred:
            effects = pm.MvNormal("a", np.zeros(3), chol=chol, shape=(3, 3))
        else:
            effects = (chol @ pm.Normal("a", shape=(3, 3))).T
        pm.Normal("y", (effects[pm.Data("g", GROUP)] * pm.Data("X", design)).sum(1), observed=Y)
    values = {"L": factor[np.tril_indices(3)], "a": np.zeros((3, 3))}
    drawn = predict(model, {"g": NEW, "X": design[:4]}, new_groups="draw", **values)["y"]
    loadings = design[:4] @ factor
    assert_joint(drawn, np.zeros(4), loadings @ loadings.T * SHARED + np.eye(4))


def test_nested_and_crossed_effects_with_a_predictor_of_the_groups():
    with pm.Model() as model:
        district = pm.Normal("d", 0, 3, shape=2)[pm.Data("district", [0, 0, 1])]
        u = pm.Data("u", A)
        school = pm.Normal("a", district + u - u.mean(), 2, shape=3)[pm.Data("g", GROUP)]
        pm.Normal("y", school + pm.Normal("c", shape=3)[pm.Data("h", GROUP[::-1])], observed=Y)
    new = {"g": [3, 4, 5, 0], "h": [0, 3, 0, 3], "district": [0, 0, 1, 1, 2, 2], "u": [*A, 1, 2, 3]}
    options = {"d": [10.0, 20.0], "a": A, "c": 4 * A, "new_groups": "draw"}
    covariance = np.diag([5.0, 15, 14, 2])
    covariance[1, 2] = covariance[2, 1] = 9
    covariance[1, 3] = covariance[3, 1] = 1
    assert_joint(predict(model, new, **options)["y"], [17, 2, -1, -1], covariance)
    with pytest.raises(ValueError, match=r"'u'.*needs 6"):
        predict(model, {name: new[name] for name in ("g", "h", "district")}, **options)


@pytest.mark.parametrize("rows", [1, 9])
def test_a_new_study_in_a_meta_analysis(rows):
    with pm.Model(coords={"study": range(9)}) as model:
        theta = pm.Normal("theta", pm.Normal("m"), pm.HalfNormal("s"), dims="study")
        pm.Normal("y", theta, pm.Data("se", 2 + Y, dims="study"), observed=Y, dims="study")
    new, labels = {"se": np.full(rows, 3.0)}, {"study": range(20, 20 + rows)}
    drawn = predict(model, new, ["y", "theta"], labels, theta=Y, new_groups="draw")
    assert_joint(drawn["y"], np.full(rows, 2), 13 * np.eye(rows))
    assert_joint(drawn["y"] - drawn["theta"], np.zeros(rows), 9 * np.eye(rows))
    assert drawn["study"][0] == 20
    with pytest.raises(ValueError, match=r"'theta'.*new_groups.*same_rows"):
        predict(model, new, theta=Y)


def test_a_new_site_is_conditioned_on_its_neighbours():
    sites = np.array([0.0, 1, 2, 2.5])
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(1, pm.HalfNormal("s"))(pm.Data("site", sites[:3])[:, None])
        pm.Normal("y", pm.MvNormal("a", np.zeros(3), kernel)[pm.Data("g", GROUP)], 0.01, observed=Y)
    mean, variance = conditional(np.zeros(4), np.exp(-((sites - sites[:, None]) ** 2) / 8), A)
    assert_joint(predict(model, {"g": [3], "site": sites}, a=A)["y"], mean, variance + 1e-4)


def softly_centred(m, s):
    pm.Potential("centre", -((a := pm.Normal("a", shape=3)).sum() ** 2))
    return a


ORDERED = pm.distributions.transforms.ordered


@pytest.mark.parametrize(
    ("effects", "message"),
    [
        (lambda m, s: pm.Dirichlet("a", np.ones(3)), "simplex"),
        (lambda m, s: pm.Normal("a", shape=3, transform=ORDERED), "orders"),
        (lambda m, s: pm.Normal("a", A, shape=3), "pm.Data"),
        (lambda m, s: pt.special.softmax(pm.Normal("a", shape=3), axis=0), "fitted ones too"),
        (softly_centred, "Potential 'centre'"),
    ],
)
def test_effects_that_have_no_next_entry(effects, message):
    with pytest.raises(ValueError, match=message):
        predict(with_effects(effects), {"g": [3]}, a=np.array([0.2, 0.3, 0.5]), new_groups="draw")


@pytest.mark.parametrize("index", [-1, 10**9])
def test_a_code_or_an_identifier_is_not_a_new_group(index):
    with pytest.raises(ValueError, match="Number new groups"):
        predict(with_effects(FORMS["centred"][0]), {"g": [index]}, a=A, new_groups="draw")
