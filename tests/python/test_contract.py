"""The first program that anybody writes, under the installed command."""

import subprocess
import sys
from pathlib import Path


def test_a_sum_a_reshard_a_step_and_a_checkpoint_that_never_import_torch(tmp_path):
    program = Path(__file__).with_name("first_program.py")
    launch = ["shardvan", "launch", "-w", "4", "-s", "2", "--"]
    subprocess.run([*launch, sys.executable, program, tmp_path], check=True, timeout=180)
