"""The package keeps up with the C headers."""

import re
from pathlib import Path

import shardvan as sv

ROOT = Path(__file__).parents[2]
# Python reaches what these do through a more general call.
SHORTHANDS = {"push", "assign", "pull", "push_pull", "task_finish"}
# An update function runs on a server's own threads, so it is written in C.
FOR_C_SERVERS = {"updates", "update_count"}


def code(pattern):
    text = "".join(path.read_text() for path in ROOT.glob(pattern))
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


def fields(struct):
    body = re.search(rf"struct {struct} {{(.*?)}};", code("include/shardvan/*.h"), re.DOTALL)[1]
    return set(re.findall(r"(\w+)[;,\[]", body)) - {"size", "reserved"}


def test_every_function_is_bound():
    declared = set(re.findall(r"\bsv_(\w+)\((?!\*)", code("include/shardvan/*.h")))
    assert declared - set(re.findall(r"\bsv_(\w+)", code("python/native/*"))) == SHORTHANDS


def test_every_option_and_counter_has_a_name():
    options = {name.removesuffix("_ms") for name in fields("sv_node_opts")}
    assert options - set(sv.Options.__annotations__) == FOR_C_SERVERS
    assert options >= set(sv.Options.__annotations__)
    numbers = fields("sv_optimizer") - {"kind", "update", "beta1", "beta2"} | {"name", "betas"}
    assert numbers == set(vars(sv.Update("any")))
    assert fields("sv_stats") == set(sv.Stats._fields)
    assert fields("sv_local_part") == set(sv.LocalPart._fields)


def test_the_public_names_are_listed_and_documented():
    public = {name for name in vars(sv) if not name.startswith("_")} - {"torch"}
    assert public == set(sv.__all__)
    assert all(getattr(sv, name).__doc__ for name in public)
