"""The OpenAPI document is true, and nothing generated from it causes a 500."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

ADMIN = {"Authorization": "Bearer admin"}
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
WITH_BODIES = [
    "/generate",
    "/v1/completions",
    "/v1/chat/completions",
    "/tokenize",
    "/detokenize",
    "/abort_request",
    "/update_weights_from_disk",
    "/release_memory_occupation",
    "/resume_memory_occupation",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/responses/input_tokens",
    "/flush_cache",
]
NOT_FOR_CHAT_MODELS = ["/v1/embeddings", "/encode", "/v1/rerank", "/v2/rerank", "/rerank"]
FOR_TRAINERS = [
    *("/pause_generation", "/continue_generation", "/update_weights_from_distributed"),
    *("/init_weights_update_group", "/destroy_weights_update_group"),
]
NEED_SLOTS = ["/load_lora_adapter", "/unload_lora_adapter"]


@pytest.fixture(scope="module")
def schema(shared_server):
    return schemathesis.openapi.from_url(shared_server.url + "/openapi.json")


def test_the_document_is_valid_and_has_a_page(server, schema):
    schema.validate()
    assert "/openapi.json" in server.http.get("/docs").text


def test_every_operation_works_with_its_example(server, schema):
    document, with_bodies = schema.raw_schema, []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            body = {}
            if "requestBody" in operation:
                with_bodies.append(path)
                reference = operation["requestBody"]["content"]["application/json"]["schema"]
                name = reference["$ref"].rpartition("/")[2]
                (body["body"],) = document["components"]["schemas"][name]["examples"]
            case = schema[path][method].Case(**body)
            response = case.call_and_validate(headers=ADMIN, checks=CHECKS)
            if path in NOT_FOR_CHAT_MODELS:
                assert (response.status_code, "This model does not" in response.text) == (400, True)
            elif path in NEED_SLOTS:
                assert (response.status_code, "--enable-lora" in response.text) == (400, True)
            else:
                assert response.status_code == 200, path
    assert sorted(with_bodies) == sorted(
        WITH_BODIES + NOT_FOR_CHAT_MODELS + NEED_SLOTS + FOR_TRAINERS
    )


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", WITH_BODIES[:7])
@pytest.mark.exhaustive
def test_generated_requests(server, schema, path, mode):
    @hypothesis.given(schema[path]["POST"].as_strategy(generation_mode=mode))
    @hypothesis.settings(
        max_examples=15,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    def check(case):
        response = case.call(headers=ADMIN)
        assert response.status_code < 500, response.text
        if "event-stream" not in response.headers["content-type"][0]:
            case.validate_response(response, checks=CHECKS)

    check()
