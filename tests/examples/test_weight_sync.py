"""The weight sync example, as two launches. Arguments: shardvan, and the example's program."""

import os
import subprocess
import sys
import unittest

SHARDVAN, EXAMPLE = (os.path.abspath(path) for path in sys.argv[1:3])
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("SHARDVAN_")}


class WeightSync(unittest.TestCase):
    def launch(self, *arguments):
        process = subprocess.Popen(
            [SHARDVAN, "launch", *arguments],
            env={**ENVIRONMENT, "SHARDVAN_SECRET": "shared"},
            stdout=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def test_a_second_launch_reads_what_the_first_publishes(self):
        job = self.launch("-w4", "-s2", EXAMPLE, "publish")
        address = job.stdout.readline().split()[-1]
        group = self.launch("--scheduler", address, "--attach", "readers", "-w2", EXAMPLE, "read")
        lines = group.communicate(timeout=60)[0].splitlines()
        for rank in 0, 1:
            self.assertIn(f"[worker {rank}] version 10 of 4 tensors, 0 wrong", lines)
        self.assertEqual((group.returncode, job.wait(60)), (0, 0))


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
