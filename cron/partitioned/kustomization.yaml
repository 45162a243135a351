# `kubectl apply -k cron/partitioned`: the same CronJob, with each run split among several pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base # or ../repair
patches:
  - path: indexed.yaml
    target:
      kind: CronJob
  # The partitions exchange reports on this volume, from any node. Many ReadWriteMany drivers ignore
  # fsGroup, so its root must already be writable for user or group 65532.
  - target:
      kind: PersistentVolumeClaim
    patch: |-
      - op: replace
        path: /spec/accessModes
        value: [ReadWriteMany]
# Copies the number of partitions into `--partition=I/N`.
replacements:
  - source:
      kind: CronJob
      fieldPath: spec.jobTemplate.spec.completions
    targets:
      - select:
          kind: CronJob
        fieldPaths:
          - spec.jobTemplate.spec.template.spec.containers.0.args.2
        options:
          delimiter: /
          index: 1
