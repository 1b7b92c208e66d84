"""The `tfpipe` command. A verb's code is imported only when that verb runs."""

import argparse
import atexit
import dataclasses
import gc
import json
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tfpipe
from tfpipe.plumbing import launcher, runtime
from tfpipe.plumbing.errors import UserError

Parser = argparse.ArgumentParser
Action = Callable[..., int | None]

_USER_ERROR, _INTERRUPTED = 2, 130


def _output(parser: Parser, metavar: str, meaning: str) -> None:
    parser.add_argument("-o", "--output", required=True, metavar=metavar, help=meaning)


def _conversion_options(parser: Parser) -> None:
    _output(parser, "SHARDS", "folder for the shards: a path or URI")
    parser.add_argument(
        "--on-error", choices=("fail", "skip"), help="skip lists bad rows in a file"
    )
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: all cores)")


def _model_options(parser: Parser, runs_it: bool = True) -> None:
    parser.add_argument("--import", metavar="MODULE", help="defines the model's custom layers")
    if runs_it:
        parser.add_argument("--run-weights", metavar="2,1", help="of each run in the average")
        parser.add_argument(
            "--tta", metavar="A,B", help="average over pictures' flip, flip_vertical and rotate"
        )
        parser.add_argument("--backend", help="auto, tensorflow or jax")
        parser.add_argument("--strategy", help="auto, tpu, mirrored, multi-worker or single")
        parser.add_argument("--precision", help="auto, float32, bfloat16 or float16")


def _print_shards(manifest: Any) -> None:
    from tfpipe.inspection.report import summary

    print(summary(manifest))


def _print_metrics(metrics: dict[str, Any]) -> None:
    from tfpipe.prediction.describing import describe_metrics

    print(describe_metrics(metrics))


def _demo(parser: Parser) -> Action:
    """shard, train and predict on text that is already on this machine"""
    parser.add_argument("-o", "--output", metavar="DIR", help="default: tfpipe-demo")

    def run(**options: Any) -> None:
        validation = tfpipe.demo(**options)["validation"]
        guess = max(validation["true_rate"].values())
        print(f"Accuracy {validation['accuracy']:.1%}; the majority-class guess gets {guess:.1%}.")

    return run


def _init(parser: Parser) -> Action:
    """write the spec that a table or a folder suggests"""
    parser.add_argument("data", metavar="DATA", help="a table, or a folder with a folder a class")
    parser.add_argument("test", metavar="TEST", nargs="?", help="the same, to predict on")
    parser.add_argument("-o", "--output", metavar="SPEC.yaml", help="default: only print it")
    parser.add_argument("--target", metavar="COLUMN", help="the column, or columns, to predict")
    parser.add_argument("--weight", metavar="COLUMN", help="the column of the rows' weights")
    parser.add_argument("--inputs", metavar="A,B", help="the columns to read (default: inferred)")
    parser.add_argument("--model", metavar="NAME", help="whose tokenizer to use")

    def run(data: str, output: str | None = None, **options: Any) -> None:
        from tfpipe.plumbing import storage
        from tfpipe.spec.inferring.initializing import as_yaml, propose, write_new

        proposal = propose(data, **options)
        print(
            write_new(storage.absolute(output), proposal) if output else as_yaml(proposal, "."),
            end="",
        )

    return run


def _shard(parser: Parser) -> Action:
    """convert the data that a spec describes into TFRecord shards"""
    parser.add_argument("spec", metavar="SPEC", help="a YAML file; see data_specs/")
    _conversion_options(parser)
    parser.add_argument("--data-dir", metavar="DIR", help="where the spec's paths start")
    parser.add_argument("--shard-size", metavar="SIZE", help="default: 128MB")
    parser.add_argument("--compression", choices=("gzip", "none"))
    parser.add_argument(
        "--rare-share",
        type=float,
        metavar="SHARE",
        help="the most bytes, from 0 to 1, to store twice so that balancing reads fast "
        "(default: a quarter, or 2 GB if that is more)",
    )
    parser.add_argument("--engine", choices=("local", "ray"))
    return lambda **options: _print_shards(tfpipe.shard(**options))


def _adopt(parser: Parser) -> Action:
    """make TFRecords that another tool wrote loadable"""
    parser.add_argument("files", nargs="+", metavar="FILE")
    _conversion_options(parser)
    parser.add_argument("--split", metavar="NAME", help="default: train")
    parser.add_argument("--spec", metavar="SPEC", help="gives the features (default: inferred)")
    return lambda **options: _print_shards(tfpipe.adopt(**options))


def _inspect(parser: Parser) -> Action:
    """show splits, classes, lengths and some rows"""
    parser.add_argument("shards", metavar="SHARDS")
    parser.add_argument("--json", action="store_true", dest="as_json")
    parser.add_argument("--plot", metavar="FILE.png")

    def run(as_json: bool = False, **options: Any) -> None:
        from tfpipe.inspection.report import as_text

        report = tfpipe.inspect(**options)
        print(json.dumps(report, indent=1) if as_json else as_text(report))

    return run


def _verify(parser: Parser) -> Action:
    """check every file against its checksum; exit status 1 if a file is bad"""
    parser.add_argument("shards", metavar="SHARDS")

    def run(shards: str) -> int:
        problems = tfpipe.verify(shards)
        print("\n".join(problems) or "All files are whole.")
        if problems:
            print("Restore these files, or delete them and convert again.", file=sys.stderr)
        return int(bool(problems))

    return run


def _train(parser: Parser) -> Action:
    """train a model on a table, a folder or shards, or resume a run"""
    from tfpipe.recipe import Recipe

    parser.add_argument(
        "shards", metavar="DATA", help="a table, a folder of classes, a spec or shards"
    )
    # Not required here, so that all missing options are named in one message.
    parser.add_argument("-o", "--output", metavar="RUN", help="folder for the run")
    parser.add_argument(
        "--config", metavar="FILE", help="YAML with these options; flags override it"
    )
    parser.add_argument("--local-workers", type=int, metavar="N", help="run as N worker processes")
    _model_options(parser, runs_it=False)
    for field in dataclasses.fields(Recipe):
        flag, meaning = f"--{field.name.replace('_', '-')}", field.metadata["help"]
        if isinstance(field.default, bool):
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
        else:
            shown = field.default not in (None, (), dataclasses.MISSING)
            parser.add_argument(
                flag, metavar="X", help=meaning + f" (default: {field.default})" * shown
            )

    def run(**options: Any) -> None:
        metrics = tfpipe.train(**options)
        if metrics["validation"] and not launcher.worker_number():
            _print_metrics(metrics["validation"])

    return run


def _evaluate(parser: Parser) -> Action:
    """score a run, or several, on a split, a table or a folder"""
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="RUN [DATA]",
        help="runs, which are averaged; then shards, a table or a folder (default: the run's own)",
    )
    parser.add_argument("--out-of-fold", action="store_true", help="each run predicts its own fold")
    parser.add_argument("--split", metavar="NAME", help="default: the one it was validated on")
    parser.add_argument("--fold", type=int, metavar="K", help="a fold of the training split")
    parser.add_argument("--by", nargs="+", metavar="FEATURE", help="also for each class of a label")
    parser.add_argument("--json", action="store_true", dest="as_json")
    _model_options(parser)

    def run(paths: list[str], as_json: bool = False, **options: Any) -> None:
        from tfpipe.plumbing import storage
        from tfpipe.recipe import RUN

        last = storage.join(storage.absolute(paths[-1]), RUN)
        data = paths.pop() if len(paths) > 1 and not storage.exists(last) else None
        metrics = tfpipe.evaluate(paths, data, **options)
        if as_json:
            print(json.dumps(metrics, indent=1))
        else:
            _print_metrics(metrics)

    return run


def _predict(parser: Parser) -> Action:
    """write predictions for shards, a table or a folder of pictures"""
    parser.add_argument("runs", nargs="+", metavar="RUN", help="several are averaged")
    parser.add_argument("data", metavar="INPUT")
    _output(parser, "OUT", "file for the predictions: CSV, or Parquet if it ends in .parquet")
    parser.add_argument(
        "--split", metavar="NAME", help="of the shards, or whose options a table takes"
    )
    parser.add_argument(
        "--columns", nargs="+", metavar="NAME", help="the columns to write; NEW=OLD renames one"
    )
    parser.add_argument(
        "--like", metavar="SAMPLE", help="a submission whose columns, ids and order to take"
    )
    parser.add_argument("--out-of-fold", action="store_true", help="each run predicts its own fold")
    parser.add_argument("--embeddings", action="store_true", help="add what the model's head reads")
    parser.add_argument("--data-dir", metavar="DIR", help="where a table's picture paths start")
    _model_options(parser)

    def run(backend: str = "auto", **options: Any) -> None:
        runtime.start_keras(backend)
        from tfpipe.prediction.predicting import predict_to_file

        print(f"Wrote {predict_to_file(**options):,} rows to {options['output']}.")

    return run


def _export(parser: Parser) -> Action:
    """write a run's model for use elsewhere"""
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--format", required=True, help="saved-model, onnx, keras or transformers")
    _output(parser, "DIR", "a new or empty folder")
    _model_options(parser, runs_it=False)
    return lambda **options: tfpipe.export(**options)


_VERBS = (_demo, _init, _shard, _adopt, _inspect, _verify, _train, _evaluate, _predict, _export)


def _parse(arguments: list[str]) -> tuple[Action, dict[str, Any]]:
    parser = Parser(prog="tfpipe", description=tfpipe.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=tfpipe.__version__)
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    for verb in _VERBS:
        name = verb.__name__.lstrip("_")
        # An option that is not given is left out, so that defaults live in one place.
        own = verbs.add_parser(
            name, help=verb.__doc__, description=verb.__doc__, argument_default=argparse.SUPPRESS
        )
        if arguments[:1] == [name]:
            own.set_defaults(action=verb(own))
    options = vars(parser.parse_args(arguments))
    return options.pop("action"), options


def _import(module: str, options: dict[str, Any]) -> None:
    """The user's module would start Keras, on whatever back end."""
    from tfpipe.plumbing.importing import Functions, import_module
    from tfpipe.recipe import gather_options

    given = gather_options(options.get("config"), options, Functions())[0]
    runtime.start_keras(given.get("backend", "auto"))
    import_module(module)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    action, options = _parse(arguments)
    runtime.own_the_process()
    if arguments[0] in ("evaluate", "predict"):
        runtime.one_core_a_batch()
    atexit.register(gc.freeze)  # Or leaving takes a second, searching TensorFlow for garbage.
    # So that what a command has begun is cleared away, as after Ctrl-C.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        workers = options.pop("local_workers", None)
        if workers is not None and launcher.worker_number() is None:
            from tfpipe.plumbing.importing import Functions
            from tfpipe.training.starting import settle

            given = {
                k: v
                for k, v in options.items()
                if k not in ("shards", "output", "config", "import")
            }
            settle(
                options["shards"], options.get("output"), options.get("config"), given, Functions()
            )
            return launcher.launch(arguments, workers)
        if options.get("format") in runtime.MADE_BY_TENSORFLOW:
            runtime.start_keras("tensorflow")
        if module := options.pop("import", None):
            _import(module, options)
        return action(**options) or 0
    except (UserError, OSError) as error:
        print(f"tfpipe: {error}", file=sys.stderr)
        return _USER_ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, earlier)
