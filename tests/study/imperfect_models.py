"""True models seen through imperfect tables."""

from dataclasses import dataclass, field

from study.true_models import QUERIES, TrueModel

import ppl_cf as cf


@dataclass
class Design:
    """A true graph, and how it is seen. `hides` maps a variable to the node that is 0 where it is missing."""

    edges: str
    hidden: str = ""
    hides: dict = field(default_factory=dict)
    explained: bool = True  # whether the study's graph has those nodes
    selected: str = ""  # "known" or "any" share, by the node S
    latent: str = ""
    columns: tuple = ()  # of each separate sample
    linear: bool = False

    def model(self, seed):
        return TrueModel(self.edges, self.hidden, seed)

    def tables(self, model):
        table = model.table()
        for name, node in self.hides.items():
            table[name] = table[name].where(table[node] == 1)
        if self.selected:
            table = table[table.S == 1].drop(columns="S")
        table = table.drop(columns=[*self.hides.values(), *self.latent])
        return [table[[*columns, "n"]] for columns in self.columns] or [table]

    def study(self, model, rows=None, rng=None, **options):
        tables, graph = self.tables(model), model.graph
        if self.selected:
            graph += "; S [selected]"
            options["selected_share"] = tables[0].n.sum() if self.selected == "known" else None
        if self.explained:
            options["missing"] = self.hides
        else:
            graph += "".join(f"; {node} [latent]" for node in self.hides.values())
        graph += "".join(f"; {name} [latent]" for name in self.latent)
        if rows:
            tables = [table.assign(n=rng.multinomial(rows, table.n / table.n.sum())) for table in tables]
        return cf.Study(graph, tables, weights="n", states={name: [0, 1] for name in self.latent}, **options)


DESIGNS = {
    "outcome missing anyhow": Design("XY XR YR", hides={"Y": "R"}, explained=False, linear=True),
    "instrument, outcome missing anyhow": Design("ZX XY ZR YR", "XY", {"Y": "R"}, explained=False, linear=True),
    "confounded, both missing anyhow": Design("XY YA XB", "XY", {"X": "A", "Y": "B"}, explained=False, linear=True),
    "both missing anyhow": Design("XY YA XB", "", {"X": "A", "Y": "B"}, explained=False),
    "confounder missing anyhow": Design("ZX ZY XY ZR YR", hides={"Z": "R"}, explained=False),
    "mediator missing anyhow": Design("XM MY MR", "XY", {"M": "R"}, explained=False),
    "missing at random": Design("ZX ZY XY ZR XR", hides={"Y": "R"}, linear=True),
    "confounder missing at random": Design("ZX ZY XY XR", hides={"Z": "R"}),
    "outcome hides itself": Design("XY YR", hides={"Y": "R"}),
    "instrument, outcome hides itself": Design("ZX XY YR", "XY", {"Y": "R"}),
    "both missing, explained": Design("XY YB AB", hides={"X": "A", "Y": "B"}),
    "selected on treatment": Design("XY XS", selected="any", linear=True),
    "case-control": Design("XY YS", selected="any"),
    "case-control, known share": Design("XY YS", selected="known"),
    "confounded case-control": Design("XY YS", "XY", selected="any", linear=True),
    "confounded case-control, known share": Design("XY YS", "XY", selected="known"),
    "back door, case-control, known share": Design("ZX ZY XY YS", selected="known"),
    "instrument, selected, known share": Design("ZX XY XS", "XY", selected="known"),
    "selection shares a cause": Design("XY XS", "YS", selected="known"),
    "selection shares a cause, any share": Design("XY XS", "YS", selected="any"),
    "outcome by a confounded proxy": Design("XY YP", "YP", latent="Y", linear=True),
    "outcome by a proxy": Design("XY YP", latent="Y"),
    "treatment by a proxy": Design("XY XP", latent="X"),
    "two-sample instrument": Design("ZX XY", "XY", columns=("ZX", "ZY"), linear=True),
    "two-sample chain": Design("XM MY", columns=("XM", "MY"), linear=True),
    "two-sample back door": Design("ZX ZY XY", columns=("ZX", "XY")),
}


def true_effect(model):
    return model.mean(QUERIES["ate"][2])


def random_design(rng):
    """A small graph with one or two kinds of imperfection."""

    def some(options, chance):
        return [option for option in options.split() if rng.random() < chance]

    edges, hidden = ["XY", "ZX", *some("ZY", 0.4), *(["XM", "MY"] if rng.random() < 0.3 else [])], some("XY ZY", 0.3)
    names, options = sorted(set("".join(edges))), {}
    for kind in rng.choice(["missing", "selected", "latent", "separate"], rng.integers(1, 3), replace=False):
        one, other = rng.choice(names, 2)
        if kind == "missing":
            edges.append(f"{other}R")
            options |= {"hides": {str(one): "R"}, "explained": rng.random() < 0.5}
        elif kind == "selected":
            edges.append(f"{one}S")
            hidden += some(f"{other}S", 0.3)
            options["selected"] = rng.choice(["known", "any"])
        elif kind == "latent":
            edges.append(f"{one}P")
            options["latent"] = str(one)
        else:
            options["columns"] = rng.choice(names, 2, replace=False)
    options["hides"] = {name: node for name, node in options.get("hides", {}).items() if name != options.get("latent")}
    if not options["hides"]:
        edges = [edge for edge in edges if "R" not in edge]
    recorded = sorted(set("".join(edges)) - {"R", "S", options.get("latent")})
    options["columns"] = [[name for name in recorded if name != lost] for lost in options.get("columns", ())]
    return Design(" ".join(edges), " ".join(hidden), **options)
