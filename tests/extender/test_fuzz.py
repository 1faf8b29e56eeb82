"""Seeded requests drawn from the OpenAPI description that the extender serves, some with faults. None may get a 5xx."""

import json
import random
from collections import Counter

import pytest

NAMES = ["a", "b", "c", "cpu", "é\n"]
"""Few, so that jobs meet nodes, types and queues that exist."""
FAULTS = [None, -1, 1e308, 2**70, "", "\ud800", [], {}, True]


class Drawer:
    def __init__(self, description, seed):
        self.components, self.random = description["components"]["schemas"], random.Random(seed)
        self.optional = self.random.choice([0.1, 0.3, 0.6])
        self.faulty = self.random.choice([0, 0, 0, 0.05])

    def draw(self, schema):
        choose = self.random.choice
        if self.random.random() < self.faulty:
            return choose(FAULTS)
        if "$ref" in schema:
            return self.draw(self.components[schema["$ref"].rpartition("/")[2]])
        if "anyOf" in schema:
            return self.draw(choose(schema["anyOf"]))
        if "enum" in schema:
            return choose(schema["enum"])
        match schema["type"]:
            case "object":
                return self.record(schema)
            case "array":
                return [self.draw(schema["items"]) for _ in range(choose([0, 1, 1, 2]))]
            case "integer" | "number":
                low, high = schema.get("minimum", schema.get("exclusiveMinimum", 0)), schema.get("maximum", 100)
                return choose([low, high, *(min(max(usual, low), high) for usual in (1, 1, 2, 4, 8))])
        return choose({"string": NAMES, "boolean": [False, True], "null": [None]}[schema["type"]])

    def record(self, schema):
        if "properties" not in schema:
            return {name: self.draw(schema["additionalProperties"]) for name in self.random.sample(NAMES, 2)}
        return {
            name: self.draw(field)
            for name, field in schema["properties"].items()
            if name in schema["required"] or self.random.random() < self.optional
        }


@pytest.mark.parametrize(("path", "requests"), [("/v1/plan", 1000), ("/filter", 200), ("/prioritize", 200)])
def test_no_described_request_gets_a_server_error(extender, path, requests):
    description = extender.http.get("/openapi.json").json()
    schema = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    codes = Counter()
    for seed in range(requests):
        body = json.dumps(Drawer(description, seed).draw(schema))
        answer = extender.http.post(path, content=body)
        assert answer.status_code in (200, 422), body
        codes[answer.status_code] += 1
    assert codes[200] > requests / 4 and codes[422]
