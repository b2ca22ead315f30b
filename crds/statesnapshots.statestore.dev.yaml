# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: statesnapshots.statestore.dev
spec:
  group: statestore.dev
  names:
    categories:
    - statestore
    kind: StateSnapshot
    plural: statesnapshots
    singular: statesnapshot
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.job
      name: Job
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.conditions[0].reason
      name: Reason
      type: string
    - jsonPath: .status.size
      name: Size
      type: string
    - jsonPath: .status.seconds
      name: Seconds
      type: integer
    - jsonPath: .spec.keep
      name: Keep
      type: boolean
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A StateSnapshot is one durable snapshot of a job's state, stored in the `snapshots.location` of the job's profile.
        properties:
          spec:
            description: The spec identifies the job to take a snapshot of. Deleting this object deletes no data.
            properties:
              format:
                description: |-
                  Overrides the savepoint format of the profile, for Flink. A job can change its state backend only by
                  restoring from a `Canonical` savepoint.
                enum:
                - Native
                - Canonical
                - null
                nullable: true
                type: string
              job:
                description: Names the job, as it appears in `status.jobs` of the profile.
                maxLength: 63
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: 'must be a job''s name: letters, digits, ''-'', ''_'' and ''.'''
                  rule: self.matches('^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$')
              keep:
                default: true
                description: If true, retention never deletes this snapshot. Scheduled snapshots are created with `false`.
                type: boolean
              profile:
                description: Names the StateStoreProfile that the job uses.
                maxLength: 63
                minLength: 1
                type: string
              scheduledFor:
                description: Records the scheduled time for which this snapshot was created.
                format: date-time
                nullable: true
                type: string
            required:
            - job
            - profile
            type: object
            x-kubernetes-validations:
            - message: a snapshot's profile and job cannot be changed
              rule: self.profile == oldSelf.profile && self.job == oldSelf.job
          status:
            description: The status reports the progress and the result of the snapshot.
            nullable: true
            properties:
              archive:
                description: Gives the directory that contains all snapshots of the job.
                nullable: true
                type: string
              conditions:
                description: Contains the condition `Ready`, which is true when a job can be restored from the snapshot.
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              copied:
                description: Gives the size of the files that are not shared with an earlier snapshot.
                nullable: true
                type: string
              failures:
                default: 0
                description: Counts the attempts that have failed.
                format: int32
                type: integer
              holdsSchedule:
                description: |-
                  Is true if another savepoint would probably restart the job or block its checkpoints. The job's schedule is
                  then held until a later snapshot is ready, this object is deleted, or `snapshots.location` changes.
                type: boolean
              interrupted:
                description: Is true if the job failed over during an attempt.
                type: boolean
              phase:
                default: Pending
                description: |-
                  Reports the phase of the snapshot. In `Pending`, it waits for the job or for an earlier snapshot. In
                  `Running`, it is being written. In `Ready`, every object has been verified. In `Failed`, the data that it
                  wrote is deleted. In `Expired`, retention is deleting it.
                enum:
                - Pending
                - Running
                - Ready
                - Failed
                - Expired
                type: string
              retryAt:
                description: Gives the time of the next attempt.
                format: date-time
                nullable: true
                type: string
              seconds:
                description: Gives the number of seconds from the creation of this object until the snapshot was ready.
                format: int64
                nullable: true
                type: integer
              size:
                description: Gives the total size of the files that a restore reads.
                nullable: true
                type: string
              sources:
                description: Lists the savepoints that Flink wrote, or the checkpoint directories of the Spark queries.
                items:
                  type: string
                type: array
              takenAt:
                description: Gives the time of the snapshot. The snapshot contains no state from after this time.
                format: date-time
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: StateSnapshot
        type: object
        x-kubernetes-validations:
        - message: metadata.name must have at most 63 characters
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
