import json

from samestep.cli import main
from tests.checkpoint.job import run


def inspect(capsys, *args):
    code = main(["inspect", *map(str, args)])
    output = capsys.readouterr()
    return code, " ".join((output.out + output.err).split())


def test_it_shows_the_newest_checkpoint_of_a_run(pool, tmp_path, capsys):
    pool(2, run, tmp_path, 2, strategy="zero", precision="bf16")
    pool(2, run, tmp_path, 3, strategy="zero", precision="bf16")
    code, output = inspect(capsys, tmp_path, "--tensors")
    assert code == 0
    values = 6 * 7 + 7 + 7 * 3 + 3 + 1 + 5
    for fact in ("step 3", "2 worker(s)", "precision=bf16", "strategy=zero", "AdamW", "T_max=20", "float32[7, 6]"):
        assert fact in output
    assert f"6 tensor(s), {values} values, {4 * values} B" in output
    assert output.endswith("checksums all hold")


def test_it_names_a_damaged_file(tmp_path, capsys):
    run(tmp_path, 1)
    (file,) = tmp_path.glob("*/worker-*")
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    code, output = inspect(capsys, file.parent)
    assert code == 1
    assert f"FAILED: {file} is damaged" in output


def test_it_says_when_there_is_nothing_it_can_read(tmp_path, capsys):
    code, output = inspect(capsys, tmp_path)
    assert code == 2
    assert "not a samestep checkpoint" in output
    (tmp_path / "manifest.json").write_text(json.dumps({"format": "samestep-checkpoint", "version": 9}))
    code, output = inspect(capsys, tmp_path)
    assert code == 2
    assert "upgrade samestep" in output
