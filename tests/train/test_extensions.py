import csv


def test_ones_own_callback_and_an_extra_logger_from_yaml(project):
    project.write(
        "mine.py",
        """
        from lightning.pytorch import Callback

        class Scaled(Callback):
            def __init__(self, factor):
                self.factor = factor

            def on_train_batch_end(self, trainer, module, *_):
                module.log("scaled_step", float(self.factor * trainer.global_step), batch_size=1)
        """,
    )
    project.write(
        "conf/experiment/mine.yaml",
        """
        model: tiny
        steps: 5
        eval_every: 2
        callbacks:
          scaled: {_target_: mine.Scaled, factor: 10}
        loggers:
          csv: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: csv}
        """,
    )
    project.succeed("experiment=mine")
    history = project.mlflow().get_metric_history
    run = project.cell().result["mlflow_run_id"]
    assert sorted(point.value for point in history(run, "scaled_step")) == [10, 20, 30, 40, 50]
    assert sorted(point.step for point in history(run, "eval/loss")) == [0, 2, 4, 5]
    with next(project.path.glob("csv/**/metrics.csv")).open() as file:
        logged = [float(row["step/loss"]) for row in csv.DictReader(file) if row["step/loss"]]
    assert logged == project.cell().series("loss")
