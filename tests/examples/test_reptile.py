import runpy

from tests.support.builds import ROOT, make_build

EXAMPLE = str(ROOT / "examples" / "reptile.py")


def test_reptiles_weights_adapt_to_an_unseen_game_better_than_fresh_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    from_meta, from_scratch = runpy.run_path(EXAMPLE)["main"](rounds=10)

    assert from_meta > from_scratch + 3


def test_it_carries_weights_from_build_to_build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builds = []
    for name in ("first", "second", "unseen"):
        (tmp_path / name).mkdir()
        builds.append(str(make_build(tmp_path / name)))

    from_meta, from_scratch = runpy.run_path(EXAMPLE)["main"](*builds, rounds=2, steps=1500)

    assert from_meta > from_scratch
