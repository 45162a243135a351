# The number of partitions, and how many run at once.
- op: add
  path: /spec/jobTemplate/spec/completions
  value: 4
- op: add
  path: /spec/jobTemplate/spec/parallelism
  value: 4
- op: add
  path: /spec/jobTemplate/spec/completionMode
  value: Indexed

# Each partition has its own attempts, and drift in one does not stop the others.
- op: move
  from: /spec/jobTemplate/spec/backoffLimit
  path: /spec/jobTemplate/spec/backoffLimitPerIndex
- op: replace
  path: /spec/jobTemplate/spec/podFailurePolicy/rules/1/action
  value: FailIndex

- op: add
  path: /spec/jobTemplate/spec/template/spec/containers/0/args/2
  value: --partition=$(JOB_COMPLETION_INDEX)/N
# The Job's uid is common to all its pods, and unlike its name is never used again.
- op: add
  path: /spec/jobTemplate/spec/template/spec/containers/0/args/3
  value: --group=$(JOB_UID)
- op: add
  path: /spec/jobTemplate/spec/template/spec/containers/0/env/-
  value:
    name: JOB_UID
    valueFrom:
      fieldRef:
        fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
