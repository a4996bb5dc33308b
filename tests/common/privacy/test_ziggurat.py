"""The sampler of secret noise, against the normal distribution."""

import numpy as np
import pytest
from scipy import stats

from umbel.common.tensors import ziggurat
from umbel.common.tensors.secret_stream import SecretStream


def test_all_layers_have_one_area_and_end_at_the_top_of_the_density():
    edges = ziggurat.edges()
    heights = stats.norm.pdf(edges[1:])
    first = edges[1] * heights[0] + stats.norm.sf(edges[1])
    areas = [edges[0] * heights[0], *(edges[1:-1] * np.diff(heights))]
    assert len(areas) == ziggurat.LAYERS
    np.testing.assert_allclose(areas, first, rtol=1e-8)


def test_values_are_normal_out_into_the_tails():
    values = ziggurat.normal(4_000_000, 3.0, SecretStream(0).words) / 3
    bounds = np.array([-np.inf, -4.4, *np.linspace(-4, 4, 81), 4.4, np.inf])
    expected = len(values) * np.diff(stats.norm.cdf(bounds))
    assert stats.chisquare(np.histogram(values, bounds)[0], expected).pvalue > 1e-3
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 2e-3


def test_the_first_layer_gives_the_tail_on_its_points_side():
    tail, points = ziggurat.edges()[1], np.tile([4.5, -4.5], 10_000)
    found = ziggurat.settled(points, np.zeros(len(points), int), SecretStream(0).words)
    assert (np.sign(found) == np.sign(points)).all()
    assert stats.kstest(np.abs(found), stats.truncnorm(tail, np.inf).cdf).pvalue > 1e-3


@pytest.mark.parametrize("layer", [1, 2000, 4095])
def test_a_point_near_an_edge_is_kept_as_often_as_it_lies_under_the_density(layer):
    outer, inner = ziggurat.edges()[layer : layer + 2]
    low, density, high = stats.norm.pdf([outer, point := 0.7 * outer + 0.3 * inner, inner])
    found = ziggurat.settled(np.full(40_000, point), np.full(40_000, layer), SecretStream(0).words)
    assert (found == point).mean() == pytest.approx((density - low) / (high - low), abs=0.01)
    assert stats.kstest(found[found != point], "norm").pvalue > 1e-3


def test_only_points_beyond_the_layer_above_are_settled():
    """Layer 7 at half its width, layer 7 at its edge, and the top layer, which has no inside."""
    draws = iter([[7 - 2**62, 7, 2**40 + 4095 - 2**63], [2**63 - 1, -(2**63)], [0, 0]])
    found = ziggurat.normal(3, 2.0, lambda count: np.array(next(draws)))
    edges = ziggurat.edges()
    assert found == pytest.approx([edges[7], 0, 2 * edges[4095] / 2**23], rel=1e-8, abs=1e-14)


def test_a_secret_stream_gives_noise_of_the_deviation_asked_for():
    assert SecretStream().normal(100_000, 3.0).std() == pytest.approx(3, rel=0.03)
    assert SecretStream().normal(0).shape == (0,)
    assert not SecretStream().normal(5, 0.0).any()
