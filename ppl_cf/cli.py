"""The `ppl-cf` command. Torch is imported only once there is work to do."""

from __future__ import annotations

import argparse
import json
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import ppl_cf as cf
from ppl_cf.errors import listing, suggestion
from ppl_cf.inference.methods import NAMES

_METHODS = ("auto", *NAMES)


class _Arguments(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ppl-cf: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except cf.Error as error:
        print(f"ppl-cf: {type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Arguments(prog="ppl-cf", description="Counterfactuals on Pyro models.")
    parser.add_argument("--version", action="version", version=cf.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help="walk through the feeder and crow stories").set_defaults(run=_demo)
    query = commands.add_parser("query", help="answer one question")
    compare = commands.add_parser("compare", help="answer one question by several methods")
    bounds = commands.add_parser("bounds", help="give the range of answers that needs no assumption about hidden noise")
    why = commands.add_parser("why", help="find an event's causes, a quantity's root causes, or what would change it")
    for command, run in ((query, _query), (compare, _compare), (bounds, _bounds), (why, _why)):
        command.set_defaults(run=run)
        command.add_argument(
            "model",
            help=f"a story ({', '.join(_stories())}), FILE.py[:function], a network file, or with --data a graph",
        )
        command.add_argument(
            "--data", metavar="FILE.csv", help="learn the model from this table; the graph is text or a file"
        )
        command.add_argument("target", help="such as 'W(B=1)' or 'Y(X=1) - Y(X=0)'")
        command.add_argument("--given", metavar="EVENT", action="append", help="the evidence, such as 'B == 0'")
        command.add_argument("--json", action="store_true", help="print JSON")
    for command in (query, compare, why):
        command.add_argument(
            "--noise", choices=("monotone", "gumbel", "independent"), help="what to assume of hidden noise"
        )
        command.add_argument("--seed", type=int)
    bounds.set_defaults(noise=None, seed=0)
    query.add_argument("more", nargs="*", metavar="target", help="further targets, answered from the same abduction")
    query.add_argument("--time-limit", type=float, metavar="SECONDS")
    query.add_argument("--method", choices=_METHODS, default="auto")
    query.add_argument("--num-samples", type=int)
    compare.add_argument("--methods", choices=_METHODS, nargs="+")
    compare.add_argument("--num-samples", type=int, nargs="+", default=[1_000, 10_000])
    why.add_argument("--rows", metavar="FILE.csv", help="a table of evidence, in place of --given")
    why.add_argument("--candidates", metavar="NAME", nargs="+", help="the sites that may be part of a cause")
    why.add_argument("--max-size", type=int, default=3, help="the most sites in one cause")
    why.add_argument(
        "--action", metavar="NAME=LOW:HIGH|NAME=A,B", type=_action, action="append", help="asks for recourse"
    )
    why.add_argument("--prob", type=float, default=0.9, help="how surely an action must bring the target about")
    return parser


def _demo(_: argparse.Namespace) -> None:
    import_module("ppl_cf.models.demo").main()


def _query(options: argparse.Namespace) -> None:
    answers = _load(options).query(
        [options.target, *options.more],
        given=_given(options),
        method=options.method,
        num_samples=options.num_samples,
        seed=options.seed,
        time_limit=options.time_limit,
    )
    for answer in answers:
        print(_as_json(answer) if options.json else answer)


def _as_json(answer: cf.Answer) -> str:
    record = {
        "query": answer.question.asked,
        "mean": answer.mean,
        "mcse": answer.mcse,
        "method": answer.method,
        "assumptions": answer.assumptions,
    }
    if answer.has_distribution:
        record |= {"std": answer.std, "interval": answer.interval()}
    if answer.is_discrete:
        record["probs"] = answer.probs.to_dict()
    record["diagnostics"] = {
        key: value
        for key, value in answer.diagnostics.items()
        if isinstance(value, int | float) and abs(value) < float("inf")
    }
    return json.dumps(record, default=lambda array: array.tolist())


def _compare(options: argparse.Namespace) -> None:
    comparison = _load(options).compare(
        options.target,
        given=_given(options),
        methods=options.methods,
        num_samples=options.num_samples,
        seed=options.seed,
    )
    table = comparison.table.assign(assumptions=[comparison.reference.assumptions] * len(comparison.table))
    print(table.to_json(orient="records", double_precision=15) if options.json else comparison)


def _bounds(options: argparse.Namespace) -> None:
    bounds = _load(options).bounds(options.target, given=_given(options))
    record: dict[str, Any] = {"lower": bounds.lower, "upper": bounds.upper, "sharp": bounds.sharp}
    if bounds.assumptions:
        record["assumptions"] = bounds.assumptions
    print(json.dumps(record) if options.json else bounds)


def _why(options: argparse.Namespace) -> None:
    from ppl_cf.data.frames import read_csv
    from ppl_cf.language.terms import is_event

    if options.rows and options.given:
        raise cf.QueryError("The evidence comes from --rows or from --given. Leave one of them out.")
    scm, target = _load(options), options.target
    shared: dict[str, Any] = {
        "given": read_csv(options.rows) if options.rows else _given(options),
        "seed": options.seed,
    }
    if options.action:
        result: Any = scm.recourse(target, actions=dict(options.action), prob=options.prob, **shared)
        cost = None if result.do is None else result.cost
        record = {"do": result.do, "cost": cost, "probability": result.probability, "mcse": result.mcse}
    elif options.candidates or is_event(scm._session().question(target, None, None).target):
        result = scm.causes(target, candidates=options.candidates, max_size=options.max_size, **shared)
        record = {"causes": result.table.assign(mcse=result.mcse).to_dict("records")}
    else:
        result = scm.attribute(target, **shared)
        record = {"baseline": result.baseline, "ranking": result.ranking}
        record |= {"shares": result.shares.T.to_dict(), "mcse": result.mcse.T.to_dict()}
    print(json.dumps(record | {"assumptions": result.assumptions}) if options.json else result)


def _action(text: str) -> tuple[str, Any]:
    name, is_named, choice = text.partition("=")
    if not is_named:
        raise argparse.ArgumentTypeError(f"write it as savings=0:5000 or job=part,full; got {text!r}")
    low, _, high = choice.partition(":")
    try:
        return name, (float(low), float(high))
    except ValueError:
        return name, choice.split(",")


def _given(options: argparse.Namespace) -> str | None:
    events = options.given or [None]
    return events[0] if len(events) == 1 else " and ".join(f"({event})" for event in events)


def _stories() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(cf.models.__path__) if module.name != "demo"]


def _load(options: argparse.Namespace) -> cf.SCM:
    source = options.model
    if options.data:
        from ppl_cf.data.frames import read_csv

        return cf.SCM.from_data(_graph_text(source), read_csv(options.data), noise=options.noise, seed=options.seed)
    if "->" in source:
        raise cf.ModelError("A graph needs a table to learn from. Give one with --data FILE.csv.")
    file, _, function = source.rpartition(":") if ".py:" in source else (source, "", "")
    if source in _stories():
        return cf.SCM(getattr(import_module(f"ppl_cf.models.{source}"), source), noise=options.noise)
    if file.endswith(".py"):
        model = _model_in(Path(file), function)
        if not isinstance(model, cf.SCM):
            return cf.SCM(model, noise=options.noise)
        if options.noise:
            raise cf.ModelError(f"{source!r} is an SCM, which has its own settings. Give noise= there.")
        return model
    if Path(source).suffix:
        return cf.SCM.from_network(source, noise=options.noise)
    raise cf.ModelError(f"There is no story {source!r}. {suggestion(source, _stories())}")


def _graph_text(source: str) -> str:
    if "->" in source or "<-" in source:
        return source
    try:
        return Path(source).read_text(encoding="utf-8-sig")
    except (OSError, ValueError):
        raise cf.ModelError(f"{source!r} is neither a graph such as 'X -> Y' nor a UTF-8 file of one.") from None


def _model_in(path: Path, name: str) -> Callable[..., Any] | cf.SCM:
    if not path.is_file():
        raise cf.ModelError(f"There is no file {str(path)!r}. Check the path.")
    sys.path.insert(0, str(path.parent))  # as when Python runs the file, so that it can import its neighbours
    try:
        namespace = runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:
        raise cf.ModelError(f"Running {str(path)!r} raised {type(error).__name__}: {error}") from error
    own = [
        key
        for key, value in namespace.items()
        if callable(value) and getattr(value, "__module__", None) == path.stem and not key.startswith("_")
    ]
    if name and not (callable(namespace.get(name)) or isinstance(namespace.get(name), cf.SCM)):
        raise cf.ModelError(f"{str(path)!r} has no function {name!r}. {suggestion(name, own)}")
    likely = [key for key in own if key in (path.stem, "model")] or own
    if not name and len(likely) != 1:
        raise cf.ModelError(
            f"{str(path)!r} defines {listing(own) or 'no function'}. Name the model, as in {path.name}:function."
        )
    return namespace[name or likely[0]]
