apiVersion: v2
name: statestore
description: Recovers Flink and Spark jobs from state that is already on the next node
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
