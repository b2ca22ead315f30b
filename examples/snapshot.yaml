# This resource takes one snapshot immediately. The profile's retention policy does not delete it.
apiVersion: statestore.dev/v1alpha1
kind: StateSnapshot
metadata:
  name: before-release
spec:
  profile: orders
  job: orders
