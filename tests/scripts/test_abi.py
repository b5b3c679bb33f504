"""The check of the binary interface passes what old programs survive, and fails the rest."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts/lib"))

import abi

HEADER = """
#include <stddef.h>
#include <stdint.h>
#define SV_LIMIT 8
enum sv_kind { SV_ONE, SV_TWO };
struct sv_fixed { uint64_t key; int peer; };
struct sv_opts { size_t size; int first, second; uint64_t wide; int last; };
#define SV_OPTS_INIT { .size = sizeof(struct sv_opts), .first = 1 }
int sv_open(const struct sv_opts *opts);
"""


def describe(old="", new="", symbol="sv_open", version="V1"):
    assert old in HEADER
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "shardvan.h").write_text(HEADER.replace(old, new, 1))
        (root / "map").write_text(f"{version} {{ global: sv_*; local: *; }};")
        link = ["-shared", "-nostdlib", f"-Wl,--version-script={root}/map", "-o", root / "lib.so"]
        source = f"int {symbol}(void) {{ return 0; }}"
        subprocess.run(["clang", "-xc", "-", *link], input=source, text=True, check=True)
        return abi.describe(root, root / "lib.so")


class Abi(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.released = describe()

    def test_additions_pass(self):
        more = "int last, reserved; uint64_t more; };\nenum { SV_NEW };\nint sv_new(void);"
        facts = describe("int last; };", more)
        self.assertEqual(abi.breaches(self.released, facts), [])
        self.assertEqual(abi.padded_ends(facts), [])

    def test_only_a_struct_that_may_grow_must_not_end_in_padding(self):
        (problem,) = abi.padded_ends(self.released)
        self.assertIn("struct sv_opts ends in padding", problem)

    def test_each_change_that_harms_an_old_program_is_named(self):
        for change, problem in [
            (("int last;", "int last, more;"), "field sv_opts.more lies in the padding"),
            (("first, second", "second, first"), "sv_opts.first was 4 bytes at 8, int, and is 4"),
            (("uint64_t wide", "double wide"), "and is 8 bytes at 16, double"),
            (("int peer;", "int peer; void *more;"), "sv_fixed was 16 bytes, and is 24 bytes"),
            (("SV_ONE,", "SV_ONE, SV_BETWEEN,"), "constant SV_TWO was 1, and is 2"),
            (("#define SV_LIMIT 8", ""), "constant SV_LIMIT was 8, and is gone"),
            ((".first = 1", ".second = 1"), "SV_OPTS_INIT.first was 0x00000001, and is 0x00000000"),
            (("*opts)", "*opts, int flags)"), "function sv_open was int (const struct sv_opts *),"),
            (("", "", "sv_other"), "symbol sv_open was V1, and is gone"),
            (("", "", "sv_open", "V2"), "symbol sv_open was V1, and is V2"),
        ]:
            with self.subTest(problem):
                self.assertIn(problem, "\n".join(abi.breaches(self.released, describe(*change))))


if __name__ == "__main__":
    unittest.main()
