"""Objects that the API server stores and statestore cannot deserialize affect no other object."""

import json

from stub_pods import build_worker_pod, start_pod

from harness.cluster import extract_binary, get_condition, run_unchecked, scale_operator, wait_until

UNSUPPORTED_TIME = "9999-12-31T23:59:59Z"


def build_resource(kind, name, **spec):
    spec = {"profile": "orders", "job": "web"} | spec
    return {"apiVersion": "statestore.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def add_managed_fields_entry(namespace, resource, **entry):
    """Any user who can patch `resource` can write its `managedFields`."""
    entry = {
        "manager": "extreme",
        "operation": "Update",
        "apiVersion": namespace.get_resource(resource)["apiVersion"],
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:metadata": {"f:labels": {"f:extreme": {}}}},
    } | entry
    patch = json.dumps([{"op": "add", "path": "/metadata/managedFields/-", "value": entry}])
    namespace.run_kubectl("patch", resource, "--type=json", f"--patch={patch}")
    stored = namespace.get_resource(resource, "--show-managed-fields")["metadata"]["managedFields"]
    assert any(entry.items() <= stored_entry.items() for stored_entry in stored)


def wait_for_invalid_message(namespace, resource, condition_type):
    def get_message():
        condition = get_condition(namespace.get_resource(resource), condition_type)
        return condition.get("reason") == "Invalid" and condition["message"]

    return wait_until(f"{resource} to be reported as invalid", get_message, 30)


def test_invalid_objects_block_neither_startup_nor_admission_nor_commands(namespace):
    namespace.apply_profile()
    start_pod(namespace, build_worker_pod("extreme"))
    limits = {"limits": [{"type": "Container", "min": {"memory": "1Mi"}}]}
    namespace.apply_manifests(
        build_resource("StateRestore", "stored", snapshot={"before": UNSUPPORTED_TIME}),
        build_resource("StateSnapshot", "stored", scheduledFor=UNSUPPORTED_TIME),
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "extreme"}, "spec": limits},
    )
    for resource in ("pod/extreme", "statestoreprofile/orders"):
        add_managed_fields_entry(namespace, resource, time=UNSUPPORTED_TIME)
    nested_fields = {}
    for _ in range(200):
        nested_fields = {"f:nested": nested_fields}
    add_managed_fields_entry(namespace, "limitrange/extreme", fieldsV1=nested_fields)
    scale_operator(0)
    scale_operator(2)

    namespace.apply_manifests(
        build_resource("StateRestore", "watched", snapshot={"before": UNSUPPORTED_TIME})
    )
    for name in ("stored", "watched"):
        assert "spec.snapshot.before" in wait_for_invalid_message(
            namespace, f"staterestore/{name}", "Restored"
        )
    assert "spec.scheduledFor" in wait_for_invalid_message(namespace, "statesnapshot/stored", "Ready")
    assert (
        "statestore.dev/profile-version"
        in start_pod(namespace, build_worker_pod("ordinary"))["metadata"]["annotations"]
    )
    wait_until("both workers in the status", lambda: namespace.get_profile_status()["workers"] == 2, 30)

    status = run_unchecked(extract_binary(), "status", "--all-namespaces")
    assert f"{namespace.name}/orders" in status.stdout
    assert f"warning: StateRestore {namespace.name}/stored is invalid: spec.snapshot.before" in status.stderr
    # The pre-uninstall check lists every labelled pod, and fails if any of them uses a volume.
    uninstall = run_unchecked(extract_binary(), "uninstall", "--namespace=statestore-system")
    assert f"{namespace.name}/extreme" in uninstall.stderr
