"""The service's OpenAPI document. Its response schemas are generated from the library's record types."""

from typing import Any, Literal

import msgspec

from data_pipeline.predictions import TrackedDialogue
from gsat_jax.schema import Schema
from gsat_jax.state import State
from launch.server.request_schemas import REFERENCE_TEMPLATE, build_reference, build_request_schemas


class SavedState(State, frozen=True, kw_only=True):
    """The state after a turn. Send it back unchanged as `previous`. Responses have format 2; format 1 is accepted."""

    format: Literal[1, 2]


class TrackedBatch(msgspec.Struct):
    """The dialogues, in the order in which they were sent."""

    dialogues: list[TrackedDialogue]


class Health(msgspec.Struct):
    """The model is loaded and compiled."""

    status: Literal["ready"]


class Error(msgspec.Struct):
    """The cause of the error, and how to correct the request."""

    error: str


def build_openapi_document(schema: Schema | None) -> dict[str, Any]:
    """Returns the OpenAPI 3.1 document of a tracker with `schema`, as JSON-serializable data."""
    records = [SavedState, TrackedBatch, Schema, Health, Error]
    _, response_schemas = msgspec.json.schema_components(records, ref_template=REFERENCE_TEMPLATE)

    def describe_body(component: str, description: str) -> dict[str, Any]:
        return {"description": description, "content": {"application/json": {"schema": build_reference(component)}}}

    def describe_get(name: str, summary: str, response: str, status: str = "200") -> dict[str, Any]:
        responses = {status: describe_body(response, "The response")}
        return {"get": {"operationId": name, "summary": summary, "responses": responses}}

    def describe_post(name: str, summary: str, request: str, response: str) -> dict[str, Any]:
        operation = describe_get(name, summary, response)["get"]
        operation["requestBody"] = {"required": True, **describe_body(request, "The request")}
        operation["responses"] |= {
            "400": describe_body("Error", "Invalid input"),
            "408": describe_body("Error", "The request timed out"),
            "413": describe_body("Error", "The body is too large"),
        }
        return {"post": operation}

    schema_response = ("Schema", "200") if schema else ("Error", "404")
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "gsat-jax",
            "version": "1",
            "description": "Dialogue state tracking. The service is stateless: each request includes the state.",
        },
        "paths": {
            "/v1/update": describe_post("update", "Track one turn", "Update", "SavedState"),
            "/v1/track": describe_post("track", "Track whole dialogues", "Batch", "TrackedBatch"),
            "/v1/schema": describe_get("schema", "What the model tracks", *schema_response),
            "/healthz": describe_get("health", "Whether the service is ready", "Health"),
        },
        "components": {"schemas": build_request_schemas(schema) | response_schemas},
    }
