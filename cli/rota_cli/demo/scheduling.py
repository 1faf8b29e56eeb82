"""`rota demo`: jobs take the GPU types that suit them, one makes room for a newcomer, and a node is lost."""

from rota_cli.demo.stage import Stage
from rota_cli.sandbox.bundled import EXAMPLES

NODES = "H100=2x4,A100=1x4,V100=1x4"
PREFACE = (
    "Kubernetes and rota are real. The nodes are virtual, and their pods run nothing.\n"
    "Speeds on one H100 were measured; those of other types and counts are assumed."
)
_JOBS = EXAMPLES / "demo"


def tell(stage: Stage) -> None:
    stage.announce("Three jobs arrive. None names a GPU type; two leave the count open.")
    first = ("resnet", "vit", "gpt2")
    for job in first:
        stage.submit(_JOBS / f"{job}.yaml")
    view = stage.until("gpt2 to spread out", lambda view: all(map(view.gpus, first)) and view.gpus("gpt2") == 8)
    stage.report(", ".join(f"{job} gets {view.where(job)}" for job in reversed(first)) + ".")

    stage.announce("bert arrives: a short job that needs 4 H100s. None is free.")
    stage.submit(_JOBS / "bert.yaml")
    view = stage.until("bert to start", lambda view: view.gpus("bert") and view.gpus("gpt2"))
    stage.report(f"gpt2 saves and shrinks to {view.where('gpt2')}, and bert starts.")

    stage.until("bert to finish", lambda view: view.jobs["bert"].finished)
    stage.announce("bert is done.")
    view = stage.until("gpt2 to grow", lambda view: view.gpus("gpt2") == 8)
    stage.report(f"gpt2 grows back to {view.where('gpt2')}.")

    stage.announce("Node h100-1 is lost, with a worker of gpt2 on it.")
    stage.sandbox.remove_nodes("h100-1")
    view = stage.until("gpt2 to recover", lambda view: 0 < view.gpus("gpt2") < 8)
    stage.report(f"gpt2 resumes on {view.where('gpt2')}. Retries used: {view.jobs['gpt2'].retries}.")

    stage.announce("A new H100 node joins.")
    stage.sandbox.add_nodes("H100=1x4")
    view = stage.until("gpt2 to grow", lambda view: view.gpus("gpt2") == 8)
    stage.report(f"gpt2 grows to {view.where('gpt2')} again.")
