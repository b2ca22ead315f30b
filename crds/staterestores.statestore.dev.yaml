# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: staterestores.statestore.dev
spec:
  group: statestore.dev
  names:
    categories:
    - statestore
    kind: StateRestore
    plural: staterestores
    singular: staterestore
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.job
      name: Job
      type: string
    - jsonPath: .spec.incident.cause
      name: Cause
      type: string
    - jsonPath: .status.signal.name
      name: Signal
      priority: 1
      type: string
    - jsonPath: .spec.incident.node
      name: From
      type: string
    - jsonPath: .status.replacements[0].node
      name: To
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.files.percentFromCache
      name: Cached%
      type: integer
    - jsonPath: .status.seconds
      name: Seconds
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A StateRestore is either a requested restore of one job from a snapshot, or the automatic recovery of a job that lost its workers on one node.
        properties:
          spec:
            description: The spec contains either the snapshot that a user requests, or the incident that the operator recorded.
            properties:
              incident:
                description: Describes the loss of workers for which the operator created this restore.
                properties:
                  cause:
                    description: |-
                      Gives the first indication of the loss. `WorkerStopped` means that the pod terminated with no other
                      indication.
                    enum:
                    - TerminationTaint
                    - NodeCordoned
                    - NodeNotice
                    - NodeLost
                    - Evicted
                    - WorkerStopped
                    type: string
                  node:
                    description: Names the node that the workers ran on.
                    maxLength: 253
                    minLength: 1
                    type: string
                  workers:
                    description: Lists the workers that are lost or about to be lost.
                    items:
                      properties:
                        name:
                          description: Gives the name of the pod.
                          maxLength: 253
                          type: string
                        subtasks:
                          description: Lists the indexes of the Flink subtasks whose state the worker held, if they are known.
                          items:
                            format: int32
                            type: integer
                          maxItems: 256
                          type: array
                        uid:
                          description: Gives the UID of the pod.
                          maxLength: 64
                          type: string
                      required:
                      - name
                      - uid
                      type: object
                    maxItems: 256
                    minItems: 1
                    type: array
                required:
                - cause
                - node
                - workers
                type: object
              job:
                description: Names the job, as it appears in `status.jobs` of the profile.
                maxLength: 63
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: 'must be a job''s name: letters, digits, ''-'', ''_'' and ''.'''
                  rule: self.matches('^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$')
              profile:
                description: Names the StateStoreProfile that the job uses.
                maxLength: 63
                minLength: 1
                type: string
              snapshot:
                description: Selects the snapshot to restore.
                nullable: true
                properties:
                  acceptRewind:
                    default: false
                    description: Confirms, for Spark, that the sinks may receive the output since the snapshot a second time.
                    type: boolean
                  archive:
                    description: |-
                      Specifies the archive that contains the snapshot, which lets you move a job. The default is the job's own
                      archive.
                    maxLength: 1024
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be s3://BUCKET/PATH (or s3a, s3p, gs), abfss://CONTAINER@HOST/PATH (or abfs, wasbs), hdfs://HOST/PATH or file:///PATH, without credentials, a query, or empty, . or .. segments
                      rule: self.matches('^((s3[ap]?|gs)://[A-Za-z0-9][A-Za-z0-9._-]*|(abfss?|wasbs?)://[a-z0-9-]+@[a-z0-9.-]+|hdfs://[A-Za-z0-9._-]+(:[0-9]{1,5})?|file:(//)?/[^/?#]+)(/[^/?#]+)*/?$') && !self.matches('/[.][.]?(/|$)|[[:cntrl:]]')
                  before:
                    description: Selects the newest snapshot that was taken before this time.
                    format: date-time
                    nullable: true
                    type: string
                  checkpointLocation:
                    description: |-
                      Specifies a new, empty directory below `checkpoints.location` to restore into, for Spark. Write the URI
                      exactly as the job will write it.
                    maxLength: 1024
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be s3://BUCKET/PATH (or s3a, s3p, gs), abfss://CONTAINER@HOST/PATH (or abfs, wasbs), hdfs://HOST/PATH or file:///PATH, without credentials, a query, or empty, . or .. segments
                      rule: self.matches('^((s3[ap]?|gs)://[A-Za-z0-9][A-Za-z0-9._-]*|(abfss?|wasbs?)://[a-z0-9-]+@[a-z0-9.-]+|hdfs://[A-Za-z0-9._-]+(:[0-9]{1,5})?|file:(//)?/[^/?#]+)(/[^/?#]+)*/?$') && !self.matches('/[.][.]?(/|$)|[[:cntrl:]]')
                  fileSinks:
                    description: Specifies a new path for each file sink, for Spark. The restore writes the sink's metadata log to that path.
                    items:
                      properties:
                        path:
                          description: Specifies the new path of the sink, which must contain no output.
                          maxLength: 1024
                          type: string
                          x-kubernetes-validations:
                          - message: must be s3://BUCKET/PATH (or s3a, s3p, gs), abfss://CONTAINER@HOST/PATH (or abfs, wasbs), hdfs://HOST/PATH or file:///PATH, without credentials, a query, or empty, . or .. segments
                            rule: self.matches('^((s3[ap]?|gs)://[A-Za-z0-9][A-Za-z0-9._-]*|(abfss?|wasbs?)://[a-z0-9-]+@[a-z0-9.-]+|hdfs://[A-Za-z0-9._-]+(:[0-9]{1,5})?|file:(//)?/[^/?#]+)(/[^/?#]+)*/?$') && !self.matches('/[.][.]?(/|$)|[[:cntrl:]]')
                        query:
                          description: Names the query's directory in the snapshot. The field is required if the snapshot has several queries.
                          maxLength: 253
                          nullable: true
                          pattern: ^[A-Za-z0-9_-]+$
                          type: string
                      required:
                      - path
                      type: object
                    maxItems: 64
                    type: array
                  name:
                    description: Selects a snapshot by its name or ID. By default, the newest snapshot is selected.
                    maxLength: 253
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be the name of an object: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
                  nodes:
                    description: Specifies how many nodes prefetch the snapshot. The default is the number of nodes that the job ran on.
                    format: int32
                    maximum: 256.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: set name or before, not both
                  rule: '!(has(self.name) && has(self.before))'
                - fieldPath: .acceptRewind
                  message: 'must be true: Spark will write the output since the snapshot again. A file sink skips batch ids that it has seen, so give each one a new path in fileSinks'
                  rule: '!has(self.checkpointLocation) || has(self.acceptRewind) && self.acceptRewind'
                - fieldPath: .fileSinks
                  message: is for Spark, and needs checkpointLocation
                  rule: '!has(self.fileSinks) || has(self.checkpointLocation)'
            required:
            - job
            - profile
            type: object
            x-kubernetes-validations:
            - message: a restore's spec cannot be changed
              rule: self == oldSelf
            - fieldPath: .snapshot
              message: 'is required, and cannot go with an incident; `snapshot: {}` takes the newest'
              rule: has(self.snapshot) != has(self.incident)
          status:
            description: The status reports the progress and the result of the restore.
            nullable: true
            properties:
              checkpoint:
                description: Gives the ID of the Flink checkpoint that was triggered by an imminent signal.
                format: int64
                nullable: true
                type: integer
              conditions:
                description: Contains the condition `Restored`, which is true when the engine runs every task again.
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
              files:
                description: |-
                  Reports where the replacements got their RocksDB files, as counted by the hook. The field is absent without
                  the hook.
                nullable: true
                properties:
                  awaitedBytes:
                    description: Counts the bytes that arrived in the cache while the engine waited.
                    format: int64
                    type: integer
                  linkedBytes:
                    description: Counts the bytes that were already in the cache.
                    format: int64
                    type: integer
                  missedBytes:
                    description: Counts the bytes that the engine downloaded itself.
                    format: int64
                    type: integer
                  percentFromCache:
                    description: Gives the linked and awaited bytes as a percentage of all bytes, rounded down.
                    format: int32
                    type: integer
                required:
                - awaitedBytes
                - linkedBytes
                - missedBytes
                - percentFromCache
                type: object
              observedGeneration:
                description: Gives the generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              phase:
                default: Noticed
                description: |-
                  Reports the phase of the restore. In `Noticed`, the workers are still running. In `Restoring`, at least one
                  has stopped. In `Completed`, the engine runs every task again. In `Cancelled`, the signal was withdrawn or
                  has expired, or the job no longer exists. In `Failed`, the job was not running again after 15 minutes. A
                  restore from a snapshot is first `Verifying`, then `Warming`, and then `Ready` until you start the job from
                  the snapshot, for at most one day.
                enum:
                - Noticed
                - Restoring
                - Verifying
                - Warming
                - Ready
                - Completed
                - Cancelled
                - Failed
                type: string
              replacements:
                description: Lists the workers that took over the lost state. For Spark, these are the executors that loaded state.
                items:
                  properties:
                    name:
                      description: Gives the name of the pod.
                      type: string
                    node:
                      description: Names the node that the pod was scheduled to.
                      nullable: true
                      type: string
                    uid:
                      description: Gives the UID of the pod.
                      type: string
                  required:
                  - name
                  - uid
                  type: object
                type: array
              seconds:
                description: |-
                  Gives the number of seconds from `timeline.workerStopped` to `timeline.restored`. This excludes the time
                  taken to detect a loss that had no signal.
                format: int64
                nullable: true
                type: integer
              signal:
                description: Describes the most severe signal of the node, or its last signal.
                nullable: true
                properties:
                  cause:
                    description: Gives the category of the signal.
                    enum:
                    - TerminationTaint
                    - NodeCordoned
                    - NodeNotice
                    - NodeLost
                    - Evicted
                    - WorkerStopped
                    type: string
                  deadline:
                    description: Gives the time at which the node is expected to terminate, for an imminent signal.
                    format: date-time
                    nullable: true
                    type: string
                  id:
                    description: Distinguishes this signal from a later signal with the same name.
                    type: string
                  name:
                    description: Gives the name of the signal in the Helm chart's signal table.
                    type: string
                  severity:
                    description: |-
                      Gives the severity of the signal. `Advisory` means that the node may terminate, so a standby node is warmed.
                      `Imminent` means that the node will terminate, so the workers are evicted. `Gone` means that the node has
                      terminated.
                    enum:
                    - Advisory
                    - Imminent
                    - Gone
                    type: string
                  since:
                    description: Gives the time at which the signal was raised or, if that is unknown, first observed.
                    format: date-time
                    type: string
                required:
                - cause
                - id
                - name
                - severity
                - since
                type: object
              snapshot:
                description: Describes the snapshot that was selected and verified.
                nullable: true
                properties:
                  change:
                    description: Describes the change to make in the job's manifest to start it from the snapshot.
                    type: string
                  folders:
                    description: Lists the savepoints or checkpoint locations to start the job from.
                    items:
                      type: string
                    type: array
                  id:
                    description: Gives the name of the snapshot's directory in the archive.
                    type: string
                  nodes:
                    description: |-
                      Gives the number of nodes that prefetch the snapshot, if that many are available. The value is 0 for a
                      snapshot without RocksDB files.
                    format: int32
                    type: integer
                  size:
                    description: Gives the total size of the files that a restore reads.
                    type: string
                  takenAt:
                    description: Gives the time of the snapshot. The snapshot contains no state from after this time.
                    format: date-time
                    type: string
                required:
                - change
                - folders
                - id
                - nodes
                - size
                - takenAt
                type: object
              timeline:
                default: {}
                description: Records the time of each step. With several workers, a step is recorded when the last worker completes it.
                properties:
                  filesHandled:
                    description: |-
                      Records when the hook handled the last file, by linking it from the cache or leaving it for the engine to
                      download.
                    format: date-time
                    nullable: true
                    type: string
                  moved:
                    description: Records when the operator evicted the workers, before the deadline of an imminent signal.
                    format: date-time
                    nullable: true
                    type: string
                  noticed:
                    description: Records when the operator observed the first indication of the loss.
                    format: date-time
                    nullable: true
                    type: string
                  replacementCreated:
                    description: |-
                      Records when the replacement pod was created. For a spare worker, this is before the loss. Spark does not
                      wait for a replacement pod.
                    format: date-time
                    nullable: true
                    type: string
                  replacementStarted:
                    description: Records when the container of the replacement pod started.
                    format: date-time
                    nullable: true
                    type: string
                  restored:
                    description: Records when the engine reported every task as running.
                    format: date-time
                    nullable: true
                    type: string
                  workerStopped:
                    description: Records when the first lost worker began to terminate, or was found to have terminated.
                    format: date-time
                    nullable: true
                    type: string
                type: object
            type: object
        required:
        - spec
        title: StateRestore
        type: object
    served: true
    storage: true
    subresources:
      status: {}
