from contextlib import closing

import tqdm.std

from fmal_torchrl.tracking.terminal import Progress


def test_the_time_left_goes_by_the_pace_since_training_began(monkeypatch, capsys):
    now = [1000]
    monkeypatch.setattr(tqdm.std, "time", lambda: now[0])
    with closing(Progress(100, 1100)) as progress:
        progress.on_activity("evaluating")
        now[0] += 480
        progress.on_activity("task 1/2 maze")
        now[0] += 40
        progress.on_update(500, {})
        assert "[00:40<01:00, 10.0step/s]" in capsys.readouterr().err
