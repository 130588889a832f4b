from gpt2kit.cli import progress


def test_a_log_gets_lines_instead_of_a_bar(monkeypatch, capsys):
    clock = iter([0, 0, 10, 40, 50])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with progress.progress_bar("Training", "steps") as report:
        for done in (1000, 1010, 1040, 1050):
            report(done, 1100, "loss 2.3")
    assert capsys.readouterr() == ("", "Training: 1,040/1,100 steps, loss 2.3, 0:01:00 left\n")
