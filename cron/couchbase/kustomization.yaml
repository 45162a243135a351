# `kubectl apply -k cron/couchbase`: the same CronJob, for the Couchbase job in this directory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base # or ../repair
configMapGenerator:
  - name: trueup-job
    behavior: replace
    files:
      - job.toml
