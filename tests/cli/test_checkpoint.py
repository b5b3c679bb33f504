"""`shardvan checkpoint`. Usage: test_checkpoint.py SHARDVAN FIXTURE"""

import json
import os
import pty
import random
import resource
import shutil
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ODD_NAME = '../a/"b"\\ \t\x1b\u00e9\u5c42\U0001f600'
INDEX = "model.safetensors.index.json"


def run(*args, **options):
    options.setdefault("stderr", subprocess.PIPE)
    command = [SHARDVAN, "checkpoint", *args]
    return subprocess.run(
        command, stdout=subprocess.PIPE, encoding="utf-8", timeout=60, check=False, **options
    )


def write_model(path, tensors, metadata=None):
    header, data = {"__metadata__": metadata}, b""
    for name, (dtype, shape, values) in tensors.items():
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def read_model(path):
    content = Path(path).read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    header, data = json.loads(content[8:start]), content[start:]
    metadata = header.pop("__metadata__")
    return metadata, {
        name: (entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def floats(first, count):
    return struct.pack(f"<{count}f", *(first + i for i in range(count)))


def small_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))


class InScratch(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        os.chdir(scratch.name)
        shutil.copytree(FIXTURE, "saved")
        self.shards = sorted(Path("saved").glob("shard-*"))

    def succeed(self, *args):
        done = run(*args)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done

    def fail_with(self, args, *words, **options):
        """It fails, says so in plain text, and changes no file."""
        before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
        done = run(*args, **options)
        self.assertEqual(done.returncode, 1, done.stderr)
        for word in words:
            self.assertIn(word, done.stderr)
        self.assertNotIn("\x1b", done.stderr)
        after = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
        self.assertEqual(after, before)
        return done


class Command(InScratch):
    def test_wrong_usage(self):
        for args in ("", "mend", "show", "show a b", "merge a", "merge a b --json", "show -- a -h"):
            done = run(*args.split())
            self.assertEqual((done.returncode, done.stdout), (2, ""), args)
        for args in ("--help", "merge a --help"):
            self.assertIn("--skip PREFIX", self.succeed(*args.split()).stdout)

    def test_show(self):
        text = self.succeed("show", "saved").stdout
        self.assertRegex(text, r"\nbfloat16 +\(4, 3\) +8 +7 +adamw #2 +adamw.weight\n")
        self.assertRegex(text, r"\nsgd #1 +sgd\(lr 0.1, ")
        self.assertIn(ODD_NAME.replace("\t\x1b", r"\x09\x1b"), text)
        shown = json.loads(self.succeed("show", "saved", "--json").stdout)
        adamw = shown["tensors"][1]
        self.assertEqual(adamw["parts"], ["weights", "master", "exp_avg", "exp_avg_sq"])
        self.assertEqual(adamw["optimizer"]["lr"], 1 / 3000)
        self.assertEqual((shown["tensors"][4]["name"], shown["metadata"]["epoch"]), (ODD_NAME, 3))
        self.fail_with(["show", "absent"], "absent/manifest.json")

    def test_verify_names_every_damaged_file(self):
        done = self.succeed("verify", "--json", "saved")
        self.assertEqual((json.loads(done.stdout)["verified"], done.stderr), (True, ""))
        self.shards[0].write_bytes(self.shards[0].read_bytes()[:-1] + b"x")
        self.shards[2].unlink()
        names = [self.shards[0].name, self.shards[2].name]
        report = json.loads(self.fail_with(["verify", "saved", "--json"], *names).stdout)
        self.assertEqual([entry["file"] for entry in report["damaged"]], names)
        self.assertIn('"adamw.weight"', report["damaged"][0]["error"])
        report = json.loads(self.fail_with(["verify", b"\xff", "--json"]).stdout)
        self.assertEqual(report["damaged"][0]["file"], "manifest.json")

    def test_progress_on_a_terminal(self):
        terminal, its_end = pty.openpty()
        done = run("merge", "saved", "out", "--skip", "valueless", stderr=its_end)
        os.close(its_end)
        self.assertEqual(done.returncode, 0)
        self.assertRegex(os.read(terminal, 1000), rb"^\rmerging: .*\(100%\)")
        os.close(terminal)


class Merge(InScratch):
    def test_whole_weights_and_metadata(self):
        self.assertIn('"valueless" has no value', self.succeed("merge", "saved", "out").stderr)
        metadata, tensors = read_model("out")
        self.assertEqual(metadata.pop("loss"), "[0.1, 2.0]")
        self.assertEqual(metadata, {"format": "pt", "epoch": "3", "note": "a sample"})
        upper_halves = b"".join(floats(value, 1)[2:] for value in range(1, 13))
        expected = {
            "sgd.weight": ("F32", [3, 5], floats(0, 15)),
            "adamw.weight": ("BF16", [4, 3], upper_halves),
            "count": ("I64", [], struct.pack("<q", 2)),
            ODD_NAME: ("F32", [5], floats(4, 5)),
            "custom.bias": ("F32", [2], floats(5, 2)),
            "empty": ("F32", [0, 4], b""),
        }
        self.assertEqual(tensors, expected)

    def test_optimizer_and_skip(self):
        self.succeed("merge", "--skip=adam", "saved", "out", "--optimizer", "--skip", "c")
        tensors = read_model("out")[1]
        momentum = tensors.pop("momentum_buffer/sgd.weight")
        self.assertEqual(momentum, ("F32", [3, 5], floats(2 / 1024, 15)))
        self.assertEqual(set(tensors), {"sgd.weight", ODD_NAME, "empty"})

    def test_a_failure_leaves_the_old_file(self):
        Path("out").write_text("old")
        self.fail_with(["merge", "saved", "out"], "out: write: File too", preexec_fn=small_files)
        self.fail_with(["merge", "saved", self.shards[1]], "the checkpoint's own files")
        self.fail_with(["merge", "saved", "absent/out"], "absent/out")
        content = self.shards[0].read_bytes()
        self.shards[0].write_bytes(content.replace(floats(4, 2) + floats(5, 1), floats(9, 3)))
        self.fail_with(["merge", "saved", "out"], self.shards[0].name, r"\x1b", "altered")


class Import(InScratch):
    def write_folder(self, files, weight_map):
        Path("model").mkdir(exist_ok=True)
        for name, tensors in files.items():
            write_model(Path("model", name), dict.fromkeys(tensors, ("F32", [99], floats(0, 99))))
        Path("model", INDEX).write_text(json.dumps({"weight_map": weight_map}))

    def test_a_folder_of_links_comes_back_from_merge(self):
        large = random.Random(1).randbytes(9_000_002)  # more than merge holds at once
        files = {
            "one": {"large": ("F16", [4_500_001], large), ODD_NAME: ("U8", [3], b"abc")},
            "two": {"none": ("F32", [2, 0], b""), "scalar": ("F64", [], b"12345678")},
            "many": {f"t{i}": ("F32", [1], floats(i, 1)) for i in range(4200)},
        }
        self.write_folder({}, {name: file for file, tensors in files.items() for name in tensors})
        for file, tensors in files.items():
            write_model(file, tensors, {"format": "np", file: "x"})
            Path("model", file).symlink_to(Path("..", file))
        self.assertEqual(self.succeed("import", "model", "new/folder").stderr, "")
        self.succeed("merge", "new/folder", "out")
        metadata, tensors = read_model("out")
        self.assertEqual(metadata, {"format": "np", "one": "x", "two": "x", "many": "x"})
        self.assertTrue(tensors == files["one"] | files["two"] | files["many"])

    def test_one_file_replaces_a_checkpoint(self):
        write_model("model.safetensors", {"w": ("I8", [2], b"ab")})
        for source in (".", "model.safetensors"):
            self.succeed("import", source, "saved")
            (tensor,) = json.loads(self.succeed("show", "saved", "--json").stdout)["tensors"]
            self.assertEqual((tensor["name"], tensor["version"]), ("w", 1))
            self.assertEqual((tensor["optimizer"], len(os.listdir("saved"))), (None, 2))

    def merged(self, source):
        self.succeed("import", source, "saved")
        self.succeed("merge", "saved", "out")
        return read_model("out")[1]

    def test_the_narrowest_floats_keep_their_shapes(self):
        tensors = {
            "a": ("F4", [3, 4], b"abcdef"),
            "b": ("F8_E4M3FNUZ", [2], b"gh"),
            "c": ("F8_E5M2FNUZ", [], b"i"),
        }
        write_model("narrow", tensors)
        self.assertEqual(self.merged("narrow"), tensors)
        self.assertRegex(self.succeed("show", "saved").stdout, r"float4_e2m1fn_x2 +\D*3\D+2\b")

    def test_a_folder_with_one_model_under_any_name(self):
        one, two = {"a": ("U8", [1], b"a")}, {"b": ("U8", [1], b"b")}
        Path("adapter").mkdir()
        write_model("adapter/adapter_model.safetensors", one)
        Path("adapter/._adapter_model.safetensors").write_bytes(b"\0\5\26\7")
        self.assertEqual(self.merged("adapter"), one)
        write_model("adapter/other.safetensors", two)
        self.fail_with(["import", "adapter", "new"], "more than one model", "other.safetensors")

        Path("unet").mkdir()
        names = [f"diffusion-0000{i}-of-00002.safetensors" for i in (1, 2)]
        write_model(f"unet/{names[0]}", one)
        self.fail_with(["import", "unet", "new"], "only 1 of the 2 files")
        write_model(f"unet/{names[1]}", two)
        self.assertEqual(self.merged("unet"), one | two)
        index = Path("unet/diffusion.safetensors.index.json")
        index.write_text(json.dumps({"weight_map": {"a": names[0], "c": names[1]}}))
        self.fail_with(["import", "unet", "new"], "lacks it")
        index.write_text(json.dumps({"weight_map": {"a": names[0], "b": names[1]}}))
        self.assertEqual(self.merged("unet"), one | two)
        write_model("unet/diffusion.fp16.safetensors", one)
        self.fail_with(["import", "unet", "new"], "more than one model")
        self.fail_with(["import", "saved", "new"], "is a checkpoint")

    def test_a_wrong_index(self):
        for files, weight_map, words in (
            ({}, {"a": "../model/one"}, '"a": the file "../model/one" is outside'),
            ({}, {"a": "one"}, '"a": cannot read model/one'),
            ({}, {"a": 1}, '"a": its file is not a string'),
            ({}, [], '"weight_map" is missing'),
            ({"one": "a"}, {"a": "one", "b": "one"}, '"b": model/one lacks it'),
            ({"two": "ab"}, {"a": "one", "b": "two"}, '"a" is in both one and two'),
        ):
            self.write_folder(files, weight_map)
            self.fail_with(["import", "model", "new"], INDEX, words)
        Path("model", INDEX).write_text('{"weight_map": {"a": "one", "a": "two"}}')
        self.fail_with(["import", Path("model", INDEX), "new"], "duplicate object key")

    def test_what_is_no_model(self):
        self.fail_with(["import", "absent", "new"], "absent: No such file")
        self.fail_with(["import", ".", "new"], "has no model.safetensors")
        Path("pytorch_model.bin").write_bytes(b"PK\x03\x04 and so on")
        self.fail_with(["import", ".", "new"], ".bin files; convert")
        self.fail_with(["import", "pytorch_model.bin", "new"], "torch.save")

    def test_a_target_that_is_no_folder(self):
        self.write_folder({"one": "a"}, {"a": "one"})
        target = "saved/manifest.json"
        self.fail_with(["import", "model", target], f"import: cannot save to {target}: opening")

    def test_a_full_disk_leaves_the_last_checkpoint(self):
        self.write_folder({"one": "a"}, {"a": "one"})
        words = ("saved/shard-0-of-1", 'tensor "a": write: File too large')
        self.fail_with(["import", "model", "saved"], *words, preexec_fn=small_files)


if __name__ == "__main__":
    SHARDVAN, FIXTURE = (str(Path(path).resolve()) for path in sys.argv[1:3])
    unittest.main(argv=sys.argv[:1])
