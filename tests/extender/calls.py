"""Builders for what kube-scheduler sends."""

import json

OWNER = {"apiVersion": "rota.dev/v1alpha1", "kind": "TrainingJob", "name": "bert", "uid": "1", "controller": True}


def pin(*nodes):
    return {"matchFields": [{"key": "metadata.name", "operator": "In", "values": list(nodes)}]}


def worker(*terms, owner=OWNER):
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    return {"metadata": {"namespace": "other", "ownerReferences": [owner]}, "spec": {"affinity": affinity}}


def plain(speeds=None, namespace="team"):
    text = speeds if isinstance(speeds, str) else json.dumps(speeds)
    annotations = {} if speeds is None else {"rota.dev/throughput": text}
    return {"metadata": {"name": "p", "namespace": namespace, "annotations": annotations}, "spec": {"containers": []}}


def call(pod, nodes):
    return json.dumps({"Pod": pod, "Nodes": None, "NodeNames": list(nodes)}).encode()
