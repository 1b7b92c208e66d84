"""Absurd input is refused quickly and by name, and large input costs what it must."""

import sys

import numpy as np
import pandas as pd
import pytest
import support

import tfpipe
from tfpipe import Balance, UserError


def test_a_yaml_of_aliases_is_refused(tmp_path):
    levels = (f"- &a{n} [{','.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    (tmp_path / "spec.yaml").write_text("seed:\n- &a0 [x]\n" + "".join(levels))
    with pytest.raises(UserError, match="with its aliases it holds over"):
        tfpipe.shard(tmp_path / "spec.yaml", tmp_path / "shards")


@pytest.mark.parametrize(
    ("feature", "spec", "message"),
    [
        ({"kind": "label", "threshold": "nan"}, {}, "`threshold` should be a number"),
        ({"kind": "label", "threshold": "inf"}, {}, "`threshold` must be a finite"),
        ({"kind": "tokens", "max_length": 10**12}, {}, "`max_length` must be from"),
        ({"kind": "tokens", "pad_id": 2**31}, {}, "`pad_id` must be from"),
        ({"kind": "array", "shape": [10**6] * 2}, {}, "`shape` may hold up to"),
        ("label", {"folds": {"count": 10**10}}, "`count` must be from 2 to 10,000"),
        ("label", {"seed": 10**30}, "`seed` must be from"),
        ("label", {"holdout": {"validation": float("nan")}}, "validation"),
    ],
)
def test_an_absurd_spec_is_refused(tmp_path, feature, spec, message):
    with pytest.raises(UserError, match=message):
        support.convert(tmp_path, pd.DataFrame({"y": [0, 1]}), {"y": feature}, spec=spec)


@pytest.mark.parametrize(
    "option",
    [
        {"seed": 2**32},
        {"epochs": 10**9},
        {"steps": 10**8},
        {"batch_size": 10**9},
        {"batch_tokens": 10**12},
        {"accumulate": 10**12},
        {"ramp_epochs": 10**9},
        {"learning_rate": "inf"},
        {"clip_norm": "nan"},
    ],
    ids=str,
)
def test_an_absurd_recipe_is_refused(reviews, tiny_bert, tmp_path, option):
    with pytest.raises(UserError, match=f"`{next(iter(option))}`"):
        tfpipe.train(
            reviews / "shards", tmp_path / "run", model=tiny_bert, target="toxic", **option
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda s: tfpipe.load(s, batch_size="64"),
            "`batch_size` should be a whole number or None",
        ),
        (lambda s: tfpipe.load(s, batch_size=10**10), "`batch_size` must be from"),
        (lambda s: tfpipe.load(s, batch_tokens=64, start_step=10**12), "epochs in"),
        (lambda s: tfpipe.load(s, fold="0"), "`fold` should be"),
        (lambda s: tfpipe.load(s, supervised="toxic"), "`supervised` should be a pair"),
        (lambda s: tfpipe.load(s, features=[1]), "`features` should be"),
        (lambda s: tfpipe.load(s, batchsize=4), "Did you mean 'batch_size'"),
        (lambda s: tfpipe.load(None), "`shards` should be a string or a path, not None"),
        (lambda s: Balance("toxic", 0.5), "`shares` should be"),
        (lambda s: tfpipe.shard(3, s), "`spec` should be"),
        (lambda s: tfpipe.adopt([3], s), "`files` should be"),
        (lambda s: tfpipe.predict(s, ["some text"]), "`data` should be .* or a DataFrame"),
        (lambda s: tfpipe.predict(s, s, colums="id"), "Did you mean 'columns'"),
        (lambda s: tfpipe.predict([], s), "names no run"),
        (lambda s: tfpipe.export(s), "missing a required argument: 'output'"),
        (lambda s: tfpipe.rebalance([1], "y"), "`dataset` should be"),
        (lambda s: tfpipe.inspect(s, plot=s / "manifest.json"), "does not end in .png"),
    ],
)
def test_a_wrong_argument_is_named(reviews, call, message):
    with pytest.raises(UserError, match=message):
        call(reviews / "shards")


def test_numpy_values_are_arguments_like_any_other(reviews):
    four = np.int64(4)
    options = {"batch_size": four, "buckets": np.array([8, 20]), "seed": four, "start_step": four}
    assert len(list(tfpipe.load(reviews / "shards", **options))) == 47


def test_one_huge_row_pads_only_its_own_batch(tmp_path):
    rows = [[5] * (1 + n % 50) for n in range(2000)] + [[5] * 100_000]
    support.convert(tmp_path, pd.DataFrame({"ids": rows}), {"ids": "tokens"})
    batches = tfpipe.load(tmp_path / "shards", batch_size=8).as_numpy_iterator()
    widths = sorted(batch["ids"]["input_ids"].shape[1] for batch in batches)
    assert (widths[-2], widths[-1]) == (56, 100_000)


def test_100_000_classes_train_evaluate_and_predict_in_under_3_gb(tmp_path):
    def table(rows):
        return pd.DataFrame({"x": [[n / rows] for n in range(rows)], "y": range(rows)})

    features = {"x": {"kind": "array", "shape": [1]}, "y": "label"}
    splits = {"train": table(100_000), "validation": table(1500).assign(x=[[-1]] * 1500)}
    support.convert(tmp_path, None, features, spec={"splits": splits})
    program = (
        "from tfpipe import cli;"
        "options = '--model own_models:dense --target y --steps 2 -o run';"
        "assert not cli.main(['train', 'shards', *options.split()]);"
        "assert not cli.main('predict run shards --columns y -o out.csv'.split());"
        # The peak that `resource` reports would count this test's own process too.
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    program = f"import sys; sys.path += {sys.path!r};{program}"
    assert support.run_python(program, cwd=tmp_path) < 3_000_000
    assert (tmp_path / "run" / "metrics.json").stat().st_size < 300_000
    assert len(pd.read_csv(tmp_path / "out.csv")) == 1500
