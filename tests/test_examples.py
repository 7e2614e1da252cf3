import re
import sys

import detect
import fit_anchors
import pytest
import scenes
import torch
import train_detector
import train_step
import train_yoso
import transformers
from detectors import DEFORMABLE_DETR, RT_DETR
from PIL import Image
from small_models import small_model


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example.__name__, "--runs", "1", *map(str, arguments)])
        example.main()
        return capsys.readouterr().out

    return run_example


def assert_shows_small_differences(output, picture):
    differences = re.findall(r"^(?:attention layers|whole model) .* (\S+)$", output, re.MULTILINE)
    assert len(differences) == 2
    # Above zero, or the two runs were the same code or saw no image.
    assert all(1e-12 < float(difference) < 1e-3 for difference in differences)
    assert Image.open(picture).width > 500


def test_detect_loads_stored_weights_and_the_users_picture(device, run, tmp_path):
    small_model("DeformableDetr")[0].save_pretrained(tmp_path)
    size = {"shortest_edge": 96, "longest_edge": 160}
    transformers.DeformableDetrImageProcessor(size=size).save_pretrained(tmp_path)
    Image.effect_noise((90, 60), 50).save(tmp_path / "grey.png")
    picture = tmp_path / "new" / "boxes.png"
    options = ["--model", tmp_path, "--image", tmp_path / "grey.png", "--out", picture]
    output = run(detect, "--device", device, *options)
    assert "96x144 pixels" in output
    assert "SEEDED" not in output
    assert_shows_small_differences(output, picture)


def test_detect_says_when_it_falls_back_to_seeded_weights(run, tmp_path, monkeypatch):
    def offline(name):
        raise OSError("no network")

    monkeypatch.setattr(transformers.AutoModelForObjectDetection, "from_pretrained", offline)
    output = run(detect, "--device", "cpu", "--model", RT_DETR, "--out", tmp_path / "boxes.png")
    assert "could not be had: no network" in output
    assert "SEEDED RANDOM weights" in output
    assert_shows_small_differences(output, tmp_path / "boxes.png")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--image", __file__], "--image must be a picture"),
        (["--seeded", "--model", "other"], f"--model must be {DEFORMABLE_DETR} or .*, not other"),
    ],
)
def test_detect_refuses_bad_options(run, options, message):
    with pytest.raises(SystemExit, match=message):
        run(detect, *options)


def test_train_step_gives_the_same_results_before_and_after(device, run, monkeypatch):
    monkeypatch.setattr(
        train_step, "seeded_detector", lambda _: small_model("DeformableDetr", num_labels=91)
    )
    output = run(train_step, "--device", device, "--size", 64, 96, "--batch", 1)
    results = [float(text) for text in re.findall(r" ms .* (\S+)$", output, re.MULTILINE)]
    assert len(results) == 6
    assert results[1::2] == pytest.approx(results[::2], rel=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_anchors_converge_on_their_cars(device, seed, monkeypatch, capsys, tmp_path):
    picture = tmp_path / "new" / "anchors.png"
    options = ["--device", device.type, "--seed", str(seed), "--out", str(picture)]
    monkeypatch.setattr(sys, "argv", ["fit_anchors", *options])
    fit_anchors.main()
    start, fitted = re.findall(r"worst (\S+) m, (\S+) degrees", capsys.readouterr().out)
    assert float(start[0]) > 2
    assert float(start[1]) > 30
    assert float(fitted[0]) < 0.4
    assert float(fitted[1]) < 6
    assert Image.open(picture).width > 500


def test_average_precision_counts_each_object_once_and_by_rank():
    truth = scenes.generate(2, torch.Generator().manual_seed(0))
    logits = torch.nn.functional.one_hot(truth.classes, 3).float()
    assert scenes.average_precision(logits, truth.boxes, truth) == pytest.approx(100)
    assert scenes.average_precision(logits.roll(1, -1), truth.boxes, truth) < 5
    # Eight wrong boxes come first, and eight repeats last.
    boxes = torch.cat([truth.boxes / 9, truth.boxes, truth.boxes], 1)
    found = scenes.average_precision(torch.cat([3 * logits, 2 * logits, logits], 1), boxes, truth)
    assert found == pytest.approx(100 * sum(n / (8 + n) for n in range(1, 9)) / 8)


def test_the_detector_trains_alike_with_either_attention(device, monkeypatch, capsys, tmp_path):
    picture = tmp_path / "new" / "detector.png"
    options = ["--device", device.type, "--steps", "10", "--batch", "2", "--seeds", "1"]
    monkeypatch.setattr(sys, "argv", ["train_detector", *options, "--out", str(picture)])
    train_detector.main()
    ours, theirs = map(float, re.findall(r"loss (\S+),", capsys.readouterr().out))
    assert ours == pytest.approx(theirs, rel=0.03)
    assert Image.open(picture).width > 500


def test_yoso_learns_what_only_attention_can_tell(device, monkeypatch, capsys):
    # Or the model would look on the hub for its own kernel.
    monkeypatch.setattr("transformers.models.yoso.modeling_yoso.load_cuda_kernels", lambda: None)
    monkeypatch.setattr(sys, "argv", ["train_yoso", "--device", device.type, "--tokens", "512"])
    train_yoso.main()
    output = capsys.readouterr().out
    assert "replaced 2 YOSO attention layer(s)" in output
    losses = [float(text) for text in re.findall(r"^step .* loss (\S+)", output, re.MULTILINE)]
    assert losses[0] > train_yoso.LOSS_WITHOUT_CONTEXT - 0.3
    assert losses[-1] < train_yoso.LOSS_WITH_CONTEXT + 0.5


@pytest.mark.parametrize("options", [["--out", "boxes.txt"], ["--device", "gpu"], ["--steps", "3"]])
def test_the_detector_refuses_bad_options_before_it_trains(options, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_detector", *options])
    with pytest.raises(SystemExit):
        train_detector.main()
    assert options[0] in capsys.readouterr().err.splitlines()[-1]
