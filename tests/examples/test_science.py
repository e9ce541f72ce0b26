"""The examples of complex numbers and of training on forces, at small sizes."""

import pytest

from examples import force_fitting, rotary_embedding, scattering
from tests.examples.test_examples import compiled  # noqa: F401  (a fixture)
from tests.planning.plans import largest_temporary

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("error::dynabackend.errors.FallbackWarning")


def test_the_far_field_is_a_fourier_transform(compiled):
    assert scattering.main(points=2100) < 0.01
    assert len(compiled.launches) == 2 and largest_temporary(compiled) <= 2 * 2100


def test_rotary_scores_depend_on_distance_alone(compiled):
    assert rotary_embedding.main(length=64) < 1e-4
    assert len(compiled.launches) == 1


def test_forces_give_back_a_pair_potential(compiled):
    assert force_fitting.fit_pair_potential(points=700) < 0.02
    assert [done.role for done in compiled.compilations] == ["forward", "forward", "backward"]


def test_a_network_learns_forces(compiled):
    assert force_fitting.fit_network(samples=256) < 0.05
    assert [done.role for done in compiled.compilations] == ["forward", "forward", "backward"]
