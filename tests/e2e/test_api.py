"""The CRDs' schemas and the operator's permissions, on a real API server."""

import json

import pytest

from harness.cluster import REPO, CommandError, get_condition, run_kubectl


def test_api_server_accepts_example_profiles(namespace):
    examples = list(REPO.glob("examples/profile*.yaml"))
    assert examples
    for example in examples:
        assert "created" in namespace.run_kubectl("apply", "--dry-run=server", f"--filename={example}")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"engine": "Storm"}, "spec.engine"),
        ({"checkpoints": {"location": "state/orders"}}, "spec.checkpoints.location.*must be s3://"),
        ({"checkpoints": {"location": "s3://state/../other"}}, "spec.checkpoints.location"),
        ({"checkpoints": {"location": "s3://a", "secretName": "a", "serviceAccountName": "b"}}, "not both"),
        ({"memory": {"rocksdb": "2GB"}}, "spec.memory.rocksdb"),
        ({"memory": {"rocksdb": 2048}}, "spec.memory.rocksdb.*at least 64Mi"),
        ({"memory": {"rocksdb": "999999999999999Ti"}}, "spec.memory.rocksdb.*at most 4Ti"),
        ({"volume": {"size": "999999999999999Ti"}}, "spec.volume.size.*at most 1000Ti"),
        ({"rocksdb": {"blockSize": "1Ti"}}, "spec.rocksdb.blockSize.*1Ki to 16Mi"),
        ({"volume": {"nodeSelector": {"a b": "c"}}}, "spec.volume.nodeSelector"),
        ({"recovery": {"standbyNodes": -1}}, "spec.recovery.standbyNodes"),
        ({"recovery": {"standbys": 2}}, "unknown field.*standbys"),
    ],
)
def test_invalid_profile_is_rejected_with_field_name(namespace, spec, message):
    with pytest.raises(CommandError, match=message):
        namespace.apply_profile(**spec)


def test_profile_gets_defaults_conditions_and_printer_columns(namespace):
    namespace.apply_profile(memory={"rocksdb": "2G"}, volume={"size": 10**11})
    profile = namespace.get_profile()
    assert profile["spec"]["recovery"] == {"standbyNodes": 1}
    ready = get_condition(profile, "Ready")
    assert (ready["status"], ready["observedGeneration"]) == ("True", profile["metadata"]["generation"])
    columns = namespace.run_kubectl("get", "ssp", "--no-headers").split()
    assert columns[:6] == ["orders", "Flink", "True", "0", "Current", "NoJobs"]


def test_kubectl_explain_describes_a_field():
    assert "replica" in run_kubectl("explain", "statestoreprofile.spec.recovery.standbyNodes")


def test_operator_cannot_read_secrets_in_job_namespace(namespace):
    impersonation_option = "--as=system:serviceaccount:statestore-system:statestore-operator"
    assert (
        json.loads(namespace.run_kubectl("get", "statestoreprofiles", "--output=json", impersonation_option))[
            "kind"
        ]
        == "List"
    )
    with pytest.raises(CommandError, match="Forbidden"):
        namespace.run_kubectl("get", "secret", "s3-credentials", impersonation_option)
