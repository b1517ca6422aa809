"""inspect: pictures of what trained models do."""

from pathlib import Path

import click

from czsl_bench.cli import options, outputs
from czsl_bench.cli.models import SelectedRun, takes_a_run


@click.command()
@takes_a_run
@click.option("--output", type=options.FILE, default="inspect.png", show_default=True, help=".png, .svg or .pdf.")
@click.option("--count", type=click.IntRange(1, 32), default=4, show_default=True, help="Images or pairs to show.")
@click.option(
    "--show",
    type=click.Choice(["pictures", "predictions", "retrieval", "embedding"], False),
    default="pictures",
    help="The method's own pictures, or a picture that any method can give.",
)
@click.option("--draw", type=int, default=0, help="Another number shows other images.")
@outputs.force
def inspect(chosen: SelectedRun, output: Path, count: int, show: str, draw: int, force: bool) -> None:
    """Draw predictions, retrieval, t-SNE, or a method's own pictures."""
    from czsl_bench.inference.figures import Figures
    from czsl_bench.inference.pictures import draw_pictures
    from czsl_bench.plotting import plain_text, save_figure
    from czsl_bench.sweeps.progress import ProgressDisplay

    outputs.require_replaceable(output, "picture", force)
    trained = chosen.first()
    with ProgressDisplay() as display, trained.evaluator(display.bank) as evaluator, plain_text():
        if show == "pictures":
            save_figure(draw_pictures(evaluator, count, draw), output)
        else:
            save_figure(getattr(Figures(trained, evaluator, count, draw), show)(), output)
    click.echo(output)


COMMANDS = [inspect]
