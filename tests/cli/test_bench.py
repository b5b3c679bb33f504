"""`shardvan bench`. Usage: test_bench.py SHARDVAN [VAN [DEVICE]]

With a van, it checks the benchmarks over that van; without, the command's own behaviour.
"""

import ctypes
import json
import math
import os
import random
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SKIPPED = 77
FLOATS = {"F32": "f", "F16": "e", "BF16": "bf16", "F64": "d"}
SUMMED = {"F32": 4, "F16": 2, "BF16": 2, "F64": 8, "I32": 4, "I64": 8}
COPIED = {"I8": 1, "I16": 2, "U8": 1, "U16": 2, "U32": 4, "U64": 8, "BOOL": 1, "C64": 8}
COPIED |= {"F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1, "F8_E4M3FNUZ": 1, "F8_E5M2FNUZ": 1}
METADATA = {"format": "pt", "note": "权重"}


def single(value):
    return ctypes.c_float(value).value


def decode(dtype, element):
    if dtype == "BF16":
        return struct.unpack("<f", b"\0\0" + element)[0]
    return struct.unpack("<" + FLOATS[dtype], element)[0]


def encode(dtype, value):
    """Rounds to nearest even. Every NaN gives the same bytes."""
    if math.isnan(value):
        return b"\xff" * SUMMED[dtype]
    if dtype == "BF16":
        if math.isfinite(value) and value != 0:
            step = 2.0 ** max(math.frexp(value)[1] - 8, -133)
            value = round(value / step) * step
        return struct.pack("<f", single(value))[2:]
    try:
        return struct.pack("<" + FLOATS[dtype], value)
    except OverflowError:
        return encode(dtype, math.copysign(math.inf, value))


def elements(dtype, data):
    return [data[at : at + SUMMED[dtype]] for at in range(0, len(data), SUMMED[dtype])]


def element_sum(dtype, element, workers):
    if dtype not in FLOATS:
        total = int.from_bytes(element, "little") * workers
        return (total % 256 ** len(element)).to_bytes(len(element), "little")
    value, total = decode(dtype, element), -0.0
    for rank in range(workers):
        total += decode(dtype, encode(dtype, value * (rank + 1)))
        total = total if dtype == "F64" else single(total)
    return encode(dtype, total)


def summed(dtype, data, workers):
    if dtype not in SUMMED:
        return data
    sums = {e: element_sum(dtype, e, workers) for e in set(elements(dtype, data))}
    return b"".join(sums[e] for e in elements(dtype, data))


def with_plain_nans(dtype, data):
    if dtype not in FLOATS:
        return data
    plain = {e: encode(dtype, decode(dtype, e)) for e in set(elements(dtype, data))}
    return b"".join(plain[e] for e in elements(dtype, data))


def save(path, tensors):
    """tensors maps a name to (dtype, shape, bytes). Nothing is aligned."""
    header, offset = {"__metadata__": METADATA}, 0
    for name, (dtype, shape, data) in tensors.items():
        span = [offset, offset + len(data)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        offset += len(data)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(t[2] for t in tensors.values()))


def load(path):
    raw = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    header, data = json.loads(raw[8:start]), raw[start:]
    metadata = header.pop("__metadata__", None)
    tensors = {
        name: (entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }
    return tensors, metadata


def every_kind_of_tensor():
    """Random bits give subnormals, NaNs and sums that overflow."""
    rng = random.Random(1)
    tensors = {
        f"{dtype}.weight": (dtype, [37, 41], rng.randbytes(37 * 41 * size))
        for dtype, size in (COPIED | SUMMED).items()
    }
    edges = [0.0, -0.0, math.inf, -math.inf, math.nan, 65504.0, 10920.0, 2.0**-24, 2.0**-15]
    for dtype in FLOATS:
        tensors[f"{dtype}.edges"] = (dtype, [len(edges)], b"".join(encode(dtype, e) for e in edges))
    return tensors | {
        "F4.weight": ("F4", [37, 82], rng.randbytes(37 * 41)),
        "large": ("F32", [331, 1009], rng.randbytes(4 * 1009) * 331),
        "scalar 😀 %s": ("F32", [], encode("F32", 0.1)),
        "empty": ("F16", [3, 0], b""),
        "": ("I64", [1], rng.randbytes(8)),
        "long" * 300: ("U8", [3], b"abc"),
    }


def shardvan(*args, **variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith("SHARDVAN_")}
    command = [SHARDVAN, *map(str, args)]
    return subprocess.run(
        command, env=env | variables, capture_output=True, text=True, timeout=300, check=False
    )


class Case(unittest.TestCase):
    BENCH = "sync"

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.model = self.folder / "a 'model'.safetensors"
        self.dump = self.folder / "out.safetensors"

    def report(self, *args):
        done = shardvan("bench", self.BENCH, "--json", *args)
        self.assertEqual(done.returncode, 0, done.stderr)
        report = json.loads(done.stdout)
        self.assertIs(report["verified"], True)
        self.assertTrue(0 < report["p50_us"] <= report["p99_us"], report)
        return report

    def sync(self, workers, servers, *args):
        job = ["-w", workers, "-s", servers, "--van", VAN, "--device", DEVICE, "--rounds", 2]
        report = self.report(*job, *args)
        self.assertEqual((report["van"], report["rounds"]), (VAN, 2))
        return report

    def refused(self, status, words, *args, **variables):
        done = shardvan("bench", self.BENCH, "--json", *args, **variables)
        self.assertEqual((done.returncode, done.stdout), (status, ""), done.stderr)
        self.assertIn(words, done.stderr)
        return done.stderr

    def launch(self, script):
        """Two workers of a job that the benchmark did not start. $1 is the test's folder."""
        return shardvan("launch", "-w", 2, "-s", 1, "--", "sh", "-c", script, SHARDVAN, self.folder)


class Sums(Case):
    def check_model(self, workers, servers, *args):
        tensors = every_kind_of_tensor()
        save(self.model, tensors)
        report = self.sync(workers, servers, "--model", self.model, "--dump", self.dump, *args)
        self.assertEqual(report["bytes"], sum(len(t[2]) for t in tensors.values()))
        dumped, metadata = load(self.dump)
        self.assertEqual((dumped.keys(), metadata), (tensors.keys(), METADATA))
        for name, (dtype, shape, data) in tensors.items():
            self.assertEqual(dumped[name][:2], (dtype, shape))
            got = with_plain_nans(dtype, dumped[name][2])
            self.assertTrue(got == summed(dtype, data, workers), f"{name} is not the sum")

    def test_shared_memory(self):
        self.check_model(4, 2)

    def test_plain_memory(self):
        self.check_model(3, 2, "--memory", "plain")

    def test_in_place(self):
        self.check_model(3, 1, "--in-place")

    def test_stored_versions_in_place_in_plain_memory(self):
        self.check_model(2, 3, "--keep", 2, "--in-place", "--memory", "plain")

    def test_servers_on_the_gpu(self):
        if DEVICE != "cuda":
            self.skipTest("needs the device cuda")
        self.check_model(4, 1, "--server-device", "cuda")

    def test_optimizers_step_every_kind_of_float(self):
        save(self.model, every_kind_of_tensor())
        servers = ["--server-device", DEVICE]
        for name, args in ("sgd", ["--in-place"]), ("adam", servers), ("adamw", ["--keep", 1]):
            report = self.sync(3, 2, "--model", self.model, "--optimizer", name, *args)
            self.assertEqual(report["optimizer"], name)

    def test_each_worker_moves_its_bytes_once_a_round(self):
        report = self.sync(2, 2, "--bytes", "1.5m", "--dtype", "bfloat16")
        self.assertEqual(report["bytes"], 3 << 19)
        self.assertEqual(report["pushed_bytes"], [3 << 19] * 2)
        self.assertEqual(report["pulled_bytes"], [3 << 19] * 2)
        self.assertAlmostEqual(report["gb_per_s"], (3 << 19) / report["p50_us"] / 1000, places=6)


class Command(Case):
    def test_it_chooses_rounds_and_van(self):
        report = self.report("-w", 2, "-s", 1, "--bytes", 4)
        self.assertGreaterEqual(report["rounds"], 5)
        self.assertEqual(report["van"], "shm")

    def test_many_rounds_are_gathered(self):
        self.assertEqual(self.report("-w2", "-s1", "--bytes=4", "--rounds=3000")["rounds"], 3000)

    def test_one_worker_prints_a_table(self):
        done = shardvan("bench", "sync", "-w", 1, "-s", 1, "--bytes", "4K", "--rounds", 1)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("4096 bytes in 1 tensor", done.stdout)
        self.assertIn("yes, bit for bit", done.stdout)

    def test_made_up_floats_are_finite_and_varied(self):
        for dtype in "float32", "float16", "bfloat16", "float64":
            args = ["--bytes", "20K", "--dtype", dtype, "--dump", self.dump, "--rounds", 1]
            self.report("-w", 1, "-s", 1, *args)
            [(name, _, data)] = load(self.dump)[0].values()
            values = {decode(name, element) for element in elements(name, data)}
            self.assertGreater(len(values), 400)
            self.assertTrue(all(0.5 <= abs(value) < 2 for value in values))

    def test_it_joins_a_job_of_two_hosts(self):
        done = self.launch(
            'SHARDVAN_HOST_ID=host$SHARDVAN_RANK exec "$0" bench sync --bytes 1M --van tcp --json '
            '--rounds $((3 + SHARDVAN_RANK)) >"$1/$SHARDVAN_RANK"'
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        report = json.loads((self.folder / "0").read_text())
        self.assertEqual((report["workers"], report["rounds"], report["verified"]), (2, 3, True))
        self.assertEqual((self.folder / "1").read_text(), "")

    def test_a_sum_that_is_off_by_one_bit_fails_and_dumps_nothing(self):
        for rank, last in enumerate([1.0, 1 + 2.0**-23]):
            data = encode("F32", 1.0) * 69999 + encode("F32", last)
            save(self.folder / f"model{rank}", {"h.0.bias": ("F32", [70000], data)})
        self.dump.write_text("earlier")
        done = self.launch(
            'exec "$0" bench sync --model "$1/model$SHARDVAN_RANK" --rounds 1 --json '
            '--dump "$1/out.safetensors" >"$1/$SHARDVAN_RANK"'
        )
        self.assertEqual(done.returncode, 1)
        self.assertIn('element 69999 of float32 tensor "h.0.bias"', done.stderr)
        self.assertIs(json.loads((self.folder / "0").read_text())["verified"], False)
        self.assertEqual(self.dump.read_text(), "earlier")

    def test_adam_takes_a_step_in_every_round(self):
        save(self.model, {"w": ("F32", [1], encode("F32", 1.0))})
        args = ["--model", self.model, "--dump", self.dump, "--optimizer", "adam", "--rounds", 4]
        self.report("-w2", "-s1", *args)
        steps, gradient = 3 + 4 + 1, 1 + 2  # with those that warm up and the one that is checked
        expected = 1 - steps * 0.01 * gradient / (gradient + 1)
        self.assertAlmostEqual(decode("F32", load(self.dump)[0]["w"][2]), expected, places=5)

    def test_a_wrong_gradient_fails(self):
        for rank, last in enumerate([1.0, 0.5]):
            data = encode("F32", 1.0) * 69999 + encode("F32", last)
            save(self.folder / f"model{rank}", {"h.0.bias": ("F32", [70000], data)})
        for bench in "sync --optimizer adam", 'save --folder "$1/c"', 'load --folder "$1/c"':
            done = self.launch(
                f'exec "$0" bench {bench} --model "$1/model$SHARDVAN_RANK" --rounds 1 --json '
                '>"$1/$SHARDVAN_RANK"'
            )
            self.assertEqual(done.returncode, 1)
            self.assertIn('element 69999 of float32 tensor "h.0.bias"', done.stderr)
            self.assertIs(json.loads((self.folder / "0").read_text())["verified"], False)

    def test_a_folder_gives_the_tensors_of_all_its_files(self):
        folder = self.folder / "model"
        folder.mkdir()
        paths = [folder / f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
        save(paths[0], {"a": ("F32", [1], encode("F32", 1.5))})
        save(paths[1], {"b": ("I32", [1], b"\7\0\0\0")})
        index = {"weight_map": {"a": paths[0].name, "b": paths[1].name}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        self.report("-w2", "-s1", "--rounds", 1, "--model", folder, "--dump", self.dump)
        sums = {"a": ("F32", [1], encode("F32", 4.5)), "b": ("I32", [1], b"\16\0\0\0")}
        self.assertEqual(load(self.dump), (sums, METADATA))
        self.refused(2, "overwrite", "-w1", "-s1", "--model", folder, "--dump", paths[1])

    def test_flags_take_the_usual_spellings(self):
        flags = "-w1 -s1 --rounds 1 --bytes 1Ki --dtype BF16 --local-reduce false --device CPU"
        self.report(*flags.split(), "--dump", self.dump)
        self.assertEqual(load(self.dump)[0]["bench"][:2], ("BF16", [512]))

    def test_the_dump_cannot_replace_the_model(self):
        save(self.model, {"w": ("U8", [1], b"x")})
        before = self.model.read_bytes()
        self.dump.symlink_to(self.model)
        for dump in self.model, self.dump:
            self.refused(2, "overwrite", "-w1", "-s1", "--model", self.model, "--dump", dump)
        self.assertEqual(self.model.read_bytes(), before)

    def test_a_bad_file_is_reported_once(self):
        def check(words, *args):
            said = self.refused(1, words, "-w4", "-s2", "--model", self.model, *args)
            self.assertEqual(len(said.splitlines()), 1, said)

        check(f"{self.model}: No such file")
        save(self.model, {})
        check("has no tensors")
        save(self.model, {"w": ("F32", [3], bytes(8))})
        check('tensor "w": shape [3] of F32 needs 12 bytes')
        save(self.model, {"w": ("F32", [2], bytes(8))})
        check("no float16 tensor", "--dtype", "float16")
        save(self.model, {"w": ("I32", [2], bytes(8))})
        check("nothing to train", "--optimizer", "sgd")
        check("none/out: No such file", "--dump", self.folder / "none/out")
        check("it is a folder", "--dump", self.folder)
        self.model.write_bytes(self.model.read_bytes()[:-1])
        check("truncated")

    def test_wrong_usage(self):
        for words, args in {
            "give -w": "--bytes 4 -s1",
            "-w": "-w0 -s1 --bytes 4",
            "-s": "-w1 -s0 --bytes 4",
            "either": "-w1 -s1",
            "--bytes or --model": "-w1 -s1 --bytes 4 --model m",
            "above 0": "-w1 -s1 --bytes 0",
            "lots": "-w1 -s1 --bytes lots",
            "multiple of 8": "-w1 -s1 --bytes 12 --dtype int64",
            "bfloat16": "-w1 -s1 --bytes 4 --dtype quarter",
            "float32 or float64": "-w1 -s1 --bytes 4 --dtype float",
            "uses one GPU": "-w1 -s1 --bytes 4 --device cuda:0 --server-device cuda:1",
            "plain": "-w1 -s1 --bytes 4 --memory heap",
            "tcp": "-w1 -s1 --bytes 4 --van udp",
            "--rounds": "-w1 -s1 --bytes 4 --rounds 0",
            "needs --device cuda": "-w1 -s1 --bytes 4 --server-device cuda",
            "adamw": "-w1 -s1 --bytes 4 --optimizer lion",
            "--keep 1": "-w1 -s1 --bytes 4 --optimizer sgd --keep 0",
            "--depth": "-w1 -s1 --bytes 4 --depth 2",
            "extra": "-w1 -s1 --bytes 4 extra",
        }.items():
            with self.subTest(args=args):
                self.refused(2, words, *args.split())
        self.assertEqual(shardvan("bench", "walk").returncode, 2)

    def test_rdma_with_no_device_does_not_fall_back(self):
        args = ["-w2", "-s1", "--bytes", 4, "--van", "rdma"]
        self.refused(1, "no RDMA device", *args, SHARDVAN_SYSFS=self.folder)

    def test_cuda_with_no_gpu_says_so(self):
        args = ["-w2", "-s1", "--bytes", 4, "--device", "cuda"]
        self.refused(1, "CUDA", *args, CUDA_VISIBLE_DEVICES="")


class Saves(Case):
    BENCH = "save"

    def test_every_kind_of_tensor_comes_back(self):
        save(self.model, every_kind_of_tensor())
        self.sync(2, 3, "--model", self.model, "--folder", self.folder, "--server-device", DEVICE)


class LoadCommand(Case):
    BENCH = "load"

    def test_it_counts_the_files_and_replaces_its_own_checkpoint(self):
        args = ["-w2", "-s2", "--bytes", "1M", "--folder", self.folder, "--rounds", 2]
        for parts, more in (3, []), (2, ["--cold", "--optimizer", "sgd"]):
            report = self.report(*args, *more)
            sizes = [path.stat().st_size for path in self.folder.glob("shard-*")]
            self.assertEqual((len(sizes), sum(sizes)), (2, report["file_bytes"]))
            self.assertEqual(report["file_bytes"] >> 20, parts)

    def test_one_worker_prints_a_table(self):
        done = shardvan("bench", "load", "-w1", "-s1", "--bytes", 8, "--folder", self.folder)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("8 bytes of weights; with the state of adam", done.stdout)

    def test_saves_leave_one_checkpoint(self):
        self.BENCH = "save"
        for more in [], ["--replace"]:
            self.report("-w2", "-s2", "--bytes", "1M", "--folder", self.folder, *more)
            self.assertEqual(len(list(self.folder.iterdir())), 3)

    def test_it_needs_a_folder_with_no_other_checkpoint(self):
        self.refused(2, "give --folder", "-w1", "-s1", "--bytes", 4)
        save(self.model, {"w": ("F32", [2], bytes(8))})
        folder = self.folder / "precious"
        self.assertEqual(shardvan("checkpoint", "import", self.model, folder).returncode, 0)
        before = sorted(folder.iterdir())
        self.refused(1, "would replace", "-w1", "-s1", "--bytes", 4, "--folder", folder)
        self.assertEqual(sorted(folder.iterdir()), before)


class Reshards(Case):
    BENCH = "reshard"

    def test_each_worker_moves_only_its_part_of_a_matrix(self):
        for keep in 0, 2:
            report = self.sync(6, 2, "--bytes", "1M", "--keep", keep, "--out-dtype", "bfloat16")
            self.assertEqual((report["from"], report["to"]), ("0-3:S0", "4-5:S1"))
            self.assertEqual(report["pushed_bytes"], [1 << 18] * 4 + [0, 0])
            self.assertEqual(report["pulled_bytes"], [0] * 4 + [1 << 18] * 2)

    def test_every_kind_of_tensor_arrives(self):
        tensors = every_kind_of_tensor()
        save(self.model, tensors)
        total = sum(len(data) for _, _, data in tensors.values())
        report = self.sync(4, 2, "--model", self.model, "--memory", "plain")
        self.assertEqual((sum(report["pushed_bytes"]), report["pulled_bytes"][3]), (total, total))

    def test_meshes_may_overlap_and_leave_a_worker_out(self):
        save(self.model, every_kind_of_tensor())
        layouts = ["--from", "3,0/1,2:S(-2, balanced),R", "--to", "2,0,1:S5"]
        for args in ["--out-dtype", "float32"], ["--keep", 1, "--out-dtype", "float16"]:
            report = self.sync(5, 2, "--model", self.model, *layouts, *args)
            self.assertEqual([n > 0 for n in report["pushed_bytes"]], [False, True] * 2 + [False])
            self.assertEqual([n > 0 for n in report["pulled_bytes"]], [True] * 3 + [False] * 2)


class ReshardCommand(Case):
    BENCH = "reshard"

    def test_a_missing_axis_cuts_the_last_and_a_scalar_is_replicated(self):
        save(self.model, {"bias": ("U8", [5], b"abcde"), "step": ("I64", [], bytes(range(8)))})
        report = self.report("-w6", "-s1", "--model", self.model, "--rounds", 1)
        self.assertEqual(report["pulled_bytes"], [0] * 4 + [3 + 8, 2 + 8])

    def test_one_worker_prints_a_table(self):
        done = shardvan("bench", "reshard", "-w1", "-s1", "--bytes", 12, "--rounds", 1)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("from 0-0:S0 to 0-0:S1", done.stdout)

    def test_one_wrong_bit_fails(self):
        for rank in range(2):
            data = bytes(69998) + bytes([rank, 0])
            save(self.folder / f"model{rank}", {"w": ("U8", [700, 100], data)})
        done = self.launch(
            'exec "$0" bench reshard --model "$1/model$SHARDVAN_RANK" --rounds 1 --json '
            '--from 0:R --to 0,1:S1 >"$1/$SHARDVAN_RANK"'
        )
        self.assertEqual(done.returncode, 1)
        self.assertIn(
            'worker 1 got 0x0, not 0x1, in element 69998 of uint8 tensor "w"', done.stderr
        )
        self.assertIs(json.loads((self.folder / "0").read_text())["verified"], False)

    def test_what_does_not_fit_is_refused_before_a_job_starts(self):
        for status, words, args in [
            (2, "both --from and --to", "--from 0:R"),
            (2, "names worker 2, but the job has 2", "--from 0:R --to 2,1:S0"),
            (2, "is partial", "--from 0,1:P(sum) --to 1:R"),
            (2, "--to: layout", "--from 0:R --to rows"),
            (2, "give float32", "--out-dtype int8"),
            (2, "--dump", "--dump out"),
            (1, "converts nothing", "--dtype int32 --out-dtype float16"),
            (1, '--from: tensor "bench"', "--from 0,1:S(0,sizes=1+2) --to 1:R"),
        ]:
            with self.subTest(args=args):
                self.refused(status, words, "-w2", "-s1", "--bytes", 64, *args.split())


def why_not_here():
    if VAN == "rdma" and not any(Path("/sys/class/infiniband").glob("*")):
        return "no RDMA device"
    if DEVICE == "cuda" and not Path("/dev/nvidiactl").exists():
        return "no GPU"
    return None


if __name__ == "__main__":
    SHARDVAN = sys.argv[1]
    VAN = sys.argv[2] if len(sys.argv) > 2 else None
    DEVICE = sys.argv[3] if len(sys.argv) > 3 else "cpu"
    if why_not_here():
        print(f"skipped: {why_not_here()}")
        sys.exit(SKIPPED)
    cases = ["Sums", "Saves", "Reshards"] if VAN else ["Command", "LoadCommand", "ReshardCommand"]
    if VAN == "rdma":  # the guest is slow, and the store's own tests have the variations
        cases = [
            "Sums.test_shared_memory",
            "Reshards.test_each_worker_moves_only_its_part_of_a_matrix",
        ]
    unittest.main(argv=[sys.argv[0], "-v", *cases])
