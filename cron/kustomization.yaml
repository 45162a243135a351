# `kubectl apply -k cron`: a nightly audit. The settings are in base/, which the overlays share.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
