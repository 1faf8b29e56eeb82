"""Manifests with as little in them as a scenario needs."""

import json

from rota_cli.sandbox.agent.script import ANNOTATION
from rota_operator.api.names import API_VERSION, GPU_RESOURCE


def scripted(script):
    """Metadata that tells the sandbox how to play a pod: one rule or a list, as in docs/sandbox.md."""
    return {"annotations": {ANNOTATION: json.dumps(script)}} if script is not None else {}


def template(gpus=0, script=None, container=None, **spec):
    resources = {"resources": {"limits": {GPU_RESOURCE: gpus}}} if gpus else {}
    main = {"name": "train", "image": "registry.example/train:1", **resources, **(container or {})}
    return {"metadata": scripted(script), "spec": {"containers": [main], **spec}}


def job(name, gpus=1, script=None, speeds=None, **spec):
    """`gpus` is a count, (min, max), or None for `workers`. `speeds` is {(GPU type, GPUs): steps a second}."""
    if gpus is not None:
        least, most = (gpus, gpus) if isinstance(gpus, int) else gpus
        spec = {"gpus": {"min": least, "max": most}, **({"resumable": True} if least < most else {}), **spec}
    if speeds:
        spec["throughput"] = throughput(speeds)
    spec = {"template": template(script=script), **spec}
    return {"apiVersion": API_VERSION, "kind": "TrainingJob", "metadata": {"name": name}, "spec": spec}


def throughput(speeds):
    return [{"gpuType": kind, "gpus": gpus, "stepsPerSecond": speed} for (kind, gpus), speed in speeds.items()]


def pod(name, gpus=0, script=None, container=None, **spec):
    """A pod that is not rota's. It goes through the default scheduler, unless it has a `nodeName`."""
    made = template(gpus, script, container, **{"restartPolicy": "Never", **spec})
    made["metadata"]["name"] = name
    return {"apiVersion": "v1", "kind": "Pod", **made}
