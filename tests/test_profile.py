"""The profile's file, and what one rank makes of it."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from overlap.backends.tuning.file import Kind, ProfileError, merge, profile_path, read
from overlap.backends.tuning.machine import Machine, Rig, versions_that_matter
from overlap.backends.tuning.profile import ProfileWarning, ignore_profile, tuned
from overlap.cli.main import main
from overlap.cli.tune import CANDIDATES
from overlap.comm.operation import Operation
from overlap.comm.team import Team
from overlap.formats import E4M3, E5M2, Format
from overlap.matmul.route import Recipe
from overlap.options import CublasMp, Fused, Ring, Torch
from overlap.problem import Problem

# Users have files like this one. A new format gets a new file, and this one never changes.
FORMAT_1 = Path(__file__).parent / "data/profile-format-1.json"
CPU, BF16 = torch.device("cpu"), Format(torch.bfloat16)
HERE = Machine(Rig("CPU", 2, 1, False), versions_that_matter(CPU))
GATHER = Kind(Operation.ALL_GATHER, BF16, BF16, torch.bfloat16, 4096, (768,))
PROBLEM = Problem(Operation.ALL_GATHER, Recipe(BF16, BF16), torch.bfloat16, 50, 4096, (768,))

pytestmark = pytest.mark.filterwarnings("error::overlap.backends.tuning.profile.ProfileWarning")


class Twins(Team):
    """Two ranks that always say the same."""

    def __init__(self):
        super().__init__(Twins, torch.distributed.HashStore(), [0, 1], 0, timeout=1)
        self.exchanges = 0

    def exchange(self, topic, value=None):
        self.exchanges += 1
        return json.loads(json.dumps([value, value]))


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("OVERLAP_PROFILE", str(tmp_path / "profile.json"))
    return tmp_path / "profile.json"


def test_format_1_keeps_its_meaning():
    gpus, cpu = read(FORMAT_1)
    libraries = {"CUDA": "13.0", "Triton": "3.6", "NCCL": "2.29", "cuBLASMp": "0.8"}
    assert gpus.machine == (("NVIDIA H200", 8, 1, False), {"torch": "2.11", **libraries})
    fp8, mxfp8 = ((Format(E5M2, name), Format(E4M3, name)) for name in ("fp8", "mxfp8"))
    listed = Kind(Operation.ALL_GATHER, *fp8, torch.float16, 4096, (512, 128, 128), own_scales=True)
    rebased = Kind(Operation.REDUCE_SCATTER, *mxfp8, torch.float32, 1792, (4096,), rebase=True)
    assert gpus.winners == {
        GATHER: {
            2048: Fused("kernel", "64x128"),
            4096: Fused("copies", "128x128"),
            8192: Fused("copies", "128x256"),
        },
        listed: {4096: Ring(streams=1)},
        rebased: {4096: CublasMp("split_p2p")},
    }
    plain = Format(torch.float32), Format(torch.float16), torch.float32
    assert cpu.machine == (("CPU", 2, 1, False), {"torch": "2.11"})
    assert cpu.winners == {Kind(Operation.ALL_REDUCE, *plain, 32, (16,)): {64: Torch()}}


def test_what_is_written_is_format_1(path):
    for section in read(FORMAT_1):
        merge(path, *section)
    # The sample leaves out an option, which takes its default.
    expected = FORMAT_1.read_text().replace('"name": "torch"', '"name": "torch", "chunks": "auto"')
    assert json.loads(path.read_text()) == json.loads(expected)


def test_whatever_tune_may_choose_is_read_back(path):
    winners = {GATHER: dict(enumerate(CANDIDATES.values(), 1))}
    merge(path, HERE, winners)
    assert read(path) == [(HERE, winners)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_reads_alike(path, encoding):
    path.write_text(FORMAT_1.read_text(), encoding=encoding, newline="\r\n")
    assert read(path) == read(FORMAT_1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\n ]\n}", "", "is damaged: Expecting .* line 34"),
        ('"format": 1', '"format": 2, "new": 0', "has format 2, from a later release"),
        ('"format": 1', '"format": "1"', '"format" is "1", not a positive integer'),
        ('"rows": 2048', '"rows": 0', 'machine 1: entry 2: "rows" is 0'),
        ('"rows": 64', '"rows": true', 'machine 2: entry 1: "rows" is true'),
        ('"rows": 64,', "", '"rows" is missing'),
        ('"rows": 2048', '"rows": 4096', "two entries name different backends"),
        ('"rebase"', '"rebased"', 'entry 5: the field "rebased" is unknown'),
        ("[16]", '["16"]', 'a width is "16"'),
        ('"b": "float16"', '"b": "half"', "unknown format 'half'"),
        ('"name": "ring"', '"name": ["ring"]', "unknown backend"),
        ('"streams": 1', '"streams": 3', "streams must be 1 or 2"),
        ('"streams": 1', '"lanes": 1', '"lanes" is unknown'),
        ('"64x128"', '"64x64"', "unknown tile '64x64'"),
        ('{"torch": "2.11"}', '{"torch": 2.11}', "the version of torch is 2.11, not a string"),
    ],
)
def test_a_bad_file_is_named_once_and_neither_used_nor_overwritten(path, old, new, cause):
    path.write_text(text := FORMAT_1.read_text().replace(old, new))
    team = Twins()
    with pytest.warns(ProfileWarning, match=f"{path} .*{cause}"):
        assert tuned(team, CPU, PROBLEM) is None
    assert tuned(team, CPU, PROBLEM) is None
    with pytest.raises(ProfileError, match=cause):
        merge(path, HERE, {GATHER: {100: Torch()}})
    assert path.read_text() == text


@pytest.mark.parametrize("contents", [b"", b"[]", b"\xff\x00\x81", b"[" * 200_000], ids=len)
def test_a_file_that_is_no_profile_is_damaged(path, contents):
    path.write_bytes(contents)
    with pytest.raises(ProfileError, match="is damaged"):
        read(path)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        (HERE._replace(versions={"torch": "1.0"}), "torch was 1.0 and is 2"),
        (HERE._replace(rig=Rig("CPU", 4, 1, False)), "for 4 ranks on CPU, not for 2 ranks on CPU"),
        (HERE._replace(rig=Rig("H200", 2, 1, True)), "for 2 ranks on shared H200, not"),
    ],
)
def test_a_stale_profile_is_not_used_until_tuned_again(path, machine, cause):
    merge(path, machine, {GATHER: {100: Ring(1)}})
    with pytest.warns(ProfileWarning, match=f"{path} is stale: .*{cause}"):
        assert tuned(Twins(), CPU, PROBLEM) is None
    merge(path, HERE, {GATHER: {100: Torch()}})
    assert tuned(Twins(), CPU, PROBLEM) == Torch()
    assert read(path)[0] == (machine, {GATHER: {100: Ring(1)}})


def test_only_a_file_that_was_named_is_missed(tmp_path, monkeypatch):
    with pytest.warns(ProfileWarning, match="does not exist"):
        tuned(Twins(), CPU, PROBLEM)
    monkeypatch.delenv("OVERLAP_PROFILE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert profile_path() == tmp_path / "overlap/profile.json"
    assert tuned(Twins(), CPU, PROBLEM) is None
    merge(profile_path(), HERE, {GATHER: {100: Torch()}})
    assert tuned(Twins(), CPU, PROBLEM) == Torch()
    monkeypatch.setenv("OVERLAP_PROFILE", "")
    assert tuned(Twins(), CPU, PROBLEM) is None


def test_a_team_can_ignore_the_profile(path):
    merge(path, HERE, {GATHER: {100: Torch()}})
    ignore_profile(team := Twins(), CPU)
    assert tuned(team, CPU, PROBLEM) is None
    team.close()
    assert tuned(team, CPU, PROBLEM) == Torch()


def test_the_nearest_entry_serves_without_file_or_peers(path):
    merge(path, HERE, {GATHER: {120: Ring(1), 200: Torch(), 2000: CublasMp()}})
    tuned(team := Twins(), CPU, PROBLEM)
    exchanges = team.exchanges
    path.unlink()

    def at(rows, **changes):
        return tuned(team, CPU, PROBLEM._replace(rows=rows // 2, **changes))

    assert [at(rows) for rows in (0, 78, 80, 154)] == [None, None, Ring(1), Ring(1)]
    assert [at(rows) for rows in (156, 300, 302)] == [Torch(), Torch(), None]
    assert at(200, recipe=Recipe(BF16, BF16, tf32=True, fast_accum=True)) == Torch()
    assert at(200, widths=(512, 128, 128)) == Torch()
    assert (at(2000), at(2000, widths=(512, 256))) == (CublasMp(), None)
    others = {"k": 4095, "widths": (769,), "out_dtype": torch.float32}
    others |= {"operation": Operation.REDUCE_SCATTER, "recipe": Recipe(BF16, Format(E4M3, "fp8"))}
    assert [at(200, **{name: value}) for name, value in others.items()] == [None] * 5
    assert team.exchanges == exchanges


def test_merging_keeps_other_entries_the_link_and_the_permissions(path, tmp_path):
    merge(real := tmp_path / "real.json", HERE, {GATHER: {100: Ring(1), 400: Ring(1)}})
    real.chmod(0o640)
    path.symlink_to(real)
    merge(path, HERE, {GATHER: {100: Torch()}})
    assert read(real) == [(HERE, {GATHER: {100: Torch(), 400: Ring(1)}})]
    assert real.stat().st_mode & 0o777 == 0o640


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    merge(path, HERE, {GATHER: {100: Ring(1)}})
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(ProfileError, match="cannot be written: No space left"):
        merge(path, HERE, {GATHER: {100: Torch()}})
    assert read(path) == [(HERE, {GATHER: {100: Ring(1)}})]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nproc", "1"], "one rank has no backend to choose"),
        (["--nproc", "3", "--shape", "8x8x8"], "M must be a multiple of 3 ranks"),
        ([], "OVERLAP_PROFILE is empty"),
        (["--profile", "damaged.json"], "damaged.json is damaged.*left as it is"),
        (["--profile", "."], "cannot be read: Is a directory"),
        (["--profile", "new.json", "--json", "new.json"], "would overwrite the profile"),
    ],
)
def test_tune_names_a_mistake_before_any_worker_starts(arguments, message, tmp_path, monkeypatch):
    monkeypatch.delattr(subprocess, "run")
    monkeypatch.setenv("OVERLAP_PROFILE", "")
    monkeypatch.chdir(tmp_path)
    Path("damaged.json").write_text("{")
    with pytest.raises(SystemExit, match=message):
        main(["tune", "--device=cpu", *arguments])
