"""Where objects live on the API server."""

from rota_operator.api.base import Resource
from rota_operator.api.names import API_VERSION

DRA = "/apis/resource.k8s.io/v1"
"""Clusters before Kubernetes 1.34 do not serve it."""


def core(plural: str, namespace: str | None = None, *rest: str) -> str:
    return _join("/api/v1", namespace, plural, *rest)


def custom(resource: type[Resource], namespace: str | None = None, *rest: str) -> str:
    return _join(f"/apis/{API_VERSION}", namespace, resource.plural, *rest)


def dra(plural: str, namespace: str | None = None, *rest: str) -> str:
    return _join(DRA, namespace, plural, *rest)


def _join(root: str, namespace: str | None, *parts: str) -> str:
    return "/".join((root, *(("namespaces", namespace) if namespace else ()), *parts))
