import subprocess
import sys


def test_saving_the_model_or_its_data_runs_it_again_and_a_fault_is_waited_out(tmp_path):
    model, table = tmp_path / "m.bn", tmp_path / "rows.csv"
    model.write_text('y ~ N(m, v)\ndata "rows.csv"\nlearn')
    table.write_text("y\n1\n3\n")
    command = [sys.executable, "-m", "bndsl", "run", str(model), "--watch", "--engine", "exact"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8") as watcher:

        def next_run():
            lines = [watcher.stdout.readline()]
            while lines[-1] and not lines[-1].startswith("Watching"):
                lines.append(watcher.stdout.readline())
            return " ".join("".join(lines).split())

        try:
            assert " m 2 0.707 " in next_run()
            table.write_text("y\n10\n30\n")
            assert " m 20 7.07 " in next_run()
            model.write_text("y ~ N(0,")
            assert "error" in next_run()
            model.write_text("y ~ N(77, 1)")
            assert "77" in next_run()
        finally:
            watcher.kill()
