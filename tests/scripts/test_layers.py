"""The checks of the layers pass what keeps the rules, and catch each kind of breach."""

import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts/lib"))

from check_fields import PLAIN_DATA  # noqa: E402
from check_layers import find_problems, wrong_includes  # noqa: E402
from report import clang_tool  # noqa: E402


def write_tree(root, files):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(text)


class Includes(unittest.TestCase):
    HEADERS = "include/shardvan.h src/base/a.h src/topo/a.h tests/a.h ps/peer/peer.h ps/peer/a.h"
    HEADERS += " ps/store/records.h ps/store/client/client.h transport/shm/shm.h"

    def problems(self, source, line):
        with tempfile.TemporaryDirectory() as root:
            write_tree(root, dict.fromkeys(self.HEADERS.split(), "") | {source: f"\n{line}\n"})
            return "\n".join(wrong_includes(Path(root)))

    def test_lower_folders_and_their_interfaces_pass(self):
        for source, line in [
            ("ps/op/b.c", '#include "src/topo/a.h"'),
            ("ps/op/b.c", '#include "ps/peer/peer.h"'),
            ("ps/peer/b.c", '#include "ps/peer/a.h"'),
            ("ps/store/server/b.c", '#include "ps/store/records.h"'),
            ("transport/b.c", '#include "transport/shm/shm.h"'),
            ("src/base/b.c", "#include <stdio.h>"),
            ("examples/b.c", "#include <shardvan.h>"),
            ("tests/b.c", '#include "ps/peer/a.h"'),
        ]:
            with self.subTest(source=source, line=line):
                self.assertEqual(self.problems(source, line), "")

    def test_higher_folders_fail_with_their_line(self):
        for source, line in [
            ("src/base/b.c", '#include "src/topo/a.h"'),
            ("src/base/b.h", '#include "../topo/a.h"'),
            ("src/kernels/b.cu", " #  include <ps/peer/peer.h>"),
            ("ps/memory/b.c", '#include "ps/peer/peer.h"'),
            ("ps/store/b.h", '#include "ps/store/client/client.h"'),
            ("include/shardvan/b.h", '#include "src/base/a.h"'),
            ("examples/b.c", '#include "src/base/a.h"'),
            ("cli/plan/b.c", '#include "tests/a.h"'),
        ]:
            with self.subTest(source=source, line=line):
                self.assertRegex(self.problems(source, line), f"^{source}:2: .* may not include")

    def test_a_private_header_fails(self):
        for source in "ps/op/b.c", "cli/plan/b.c":
            self.assertEqual(
                self.problems(source, '#include "ps/peer/a.h"'),
                f"{source}:2: ps/peer/a.h is private; include ps/peer/peer.h",
            )

    def test_a_folder_without_a_place_fails(self):
        for source in "src/new/b.c", "ps/b.c", "ps/peer/new/b.c":
            self.assertIn("no place in the order", self.problems(source, ""))


def ring(folder, count):
    """Files of which each calls the next, and the last the first."""
    names = [f"{folder.replace('/', '_')}_{at}" for at in range(count)]
    return {
        f"{folder}/{name}.c": f"void {after}(void); void {name}(void) {{ {after}(); }}"
        for name, after in zip(names, names[1:] + names[:1], strict=True)
    }


PEER = '#include "ps/peer/peer.h"\n'
SHM = '#include "transport/shm/shm.h"\n'
# What each line of ps/op/fields.c does, and whether that is a breach.
TOUCHES = [
    ("return peer->state;", True),
    ("peer->state = 1;", True),
    ("return *&(*peer).state;", True),
    ("return peer->counts.sent;", True),
    ("return peer->either;", True),
    ("return STATE(peer);", True),
    ("return peer->rank;", False),
    ("peer->rank = 1;", True),
    ("peer->rank++;", True),
    ("return peer->last.id + peer->name[0];", False),
    ("peer->last.id = 1;", True),
    ("peer->name[0] = 1;", True),
    ("int seen[4]; return seen[peer->rank] = 1;", False),
    ("return offsetof(struct peer, state);", True),
    ("return SV_CONTAINER_OF(peer, struct peer, state) != NULL;", True),
    ("return offsetof(struct record, id);", False),
    ("*peer = (struct peer){ .state = 1 };", True),
    ("*peer = (struct peer){ 0, 1 };", True),
    ("*peer = (struct peer){ 0 };", False),
    ("return peer_state(peer);", False),
    ("struct record record = { .id = 1 }; return ++record.id;", False),
    ("struct opts opts = { .size = 1 }; return ++opts.size;", False),
    ("return div(1, 1).quot;", False),
]
TREE = {
    PLAIN_DATA: "record peer.rank peer.last peer.name # a comment\ngone\n",
    "include/shardvan.h": "struct opts { int size; }; void node_close(void), peer_count(void);",
    "transport/van.h": "struct link { int up; };",
    "transport/shm/shm.h": '#include "transport/van.h"\nstruct ring { int head; };',
    "transport/shm/van.c": SHM
    + "int shm(struct link *l, struct ring *r) { return l->up + r->head; }",
    "transport/tcp/van.c": SHM + "int tcp(struct ring *ring) { return ring->head; }",
    "ps/peer/peer.h": """#include <shardvan.h>
#include <stddef.h>
#include <stdlib.h>
#define SV_CONTAINER_OF(at, type, field) ((char *)(at) - offsetof(type, field))
struct record { int id; };
struct peer {
    int rank, state;
    struct record last;
    char name[8];
    struct { int sent; } counts;
    union { int either; };
};
#define STATE(peer) (peer)->state
static inline int peer_state(struct peer *peer) { return peer->state; }
void peer_open(struct peer *peer), op_fail(void);
""",
    "ps/peer/peer.c": PEER + "void peer_open(struct peer *peer) { peer->state = 1; }\n"
    "void peer_count(void) {} void peer_secret(void) {}",
    "ps/peer/upward.c": PEER + "void peer_lose(void) { op_fail(); node_close(); }",
    "ps/op/op.c": PEER + "void peer_lose(void); void op_fail(void) { peer_lose(); }",
    "ps/op/proper.c": PEER + "void op_start(void) { peer_open(NULL); peer_count(); }",
    "ps/op/fields.c": PEER
    + "".join(f"int f{at}(struct peer *peer) {{ {c} }}\n" for at, (c, _) in enumerate(TOUCHES)),
    "ps/op/unclear.c": "#ifdef __clang__\n#error not for clang\n#endif\n",
    "ps/node/node.c": "void node_close(void) {}",
    "tests/test.c": PEER
    + "void peer_secret(void); int t(struct peer *p) { peer_secret(); return p->state; }",
    **ring("ps/exec", 10),
    **ring("ps/local", 11),
    **ring("transport", 11),
}


@unittest.skipUnless(shutil.which(clang_tool("clang-query")), "clang-query is not installed")
class Built(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        sources = [name for name in TREE if name.endswith(".c")]
        project = f"""project('tree', 'c')
static_library('tree', {sources}, include_directories: ['.', 'include'])
"""
        with tempfile.TemporaryDirectory(prefix="with space ") as folder:
            root = Path(folder)
            write_tree(root, TREE | {"meson.build": project})
            setup = ["env", "CC=gcc", "meson", "setup", "build"]
            subprocess.run(setup, cwd=root, check=True, stdout=subprocess.DEVNULL)
            cls.found = find_problems(root, root / "build")

    def test_symbols_show_breaches_that_includes_do_not(self):
        self.assertEqual(self.found["includes"], [])
        self.assertEqual(
            self.found["symbols"],
            [
                "ps/op/op.c: ps/peer/peer.h does not declare peer_lose",
                "ps/peer/upward.c: ps/peer may not use node_close of ps/node/node.c",
                "ps/peer/upward.c: ps/peer may not use op_fail of ps/op/op.c",
            ],
        )

    def test_a_cycle_in_ps_fails_if_it_is_long_or_spans_folders(self):
        long, wide = self.found["cycles"]
        self.assertRegex(long, "^ps/local/.*: 11 files in 1 folder")
        self.assertRegex(wide, "2 files in 2 folder.*: ps/op/op.c ps/peer/upward.c$")

    def test_fields_of_another_folder_fail_unless_they_are_listed(self):
        lines = ",".join(str(line) for line, (_, fails) in enumerate(TOUCHES, 2) if fails)
        self.assertEqual(
            [problem for problem in self.found["fields"] if "touches" in problem],
            [
                f"ps/op/fields.c:{lines}: touches struct peer of ps/peer/peer.h",
                "transport/tcp/van.c:2: touches struct ring of transport/shm/shm.h",
            ],
        )

    def test_a_file_that_clang_cannot_read_fails(self):
        self.assertIn("../ps/op/unclear.c:2:2: error: not for clang", self.found["fields"])

    def test_a_listed_struct_that_is_gone_fails(self):
        self.assertIn(f"{PLAIN_DATA}: no header defines gone", self.found["fields"])


if __name__ == "__main__":
    unittest.main(verbosity=2)
