import learning


def test_the_clock_stops_when_a_whole_window_averages_the_goal(monkeypatch):
    monkeypatch.setattr(learning, "WINDOW", 30)
    curve = {10 * index: value for index, value in enumerate([12, 0, 0, 20, 6, 1, 50], 1)}
    assert learning.steps_to(9, curve) == 60
    assert learning.steps_to(20, curve) == float("inf")
