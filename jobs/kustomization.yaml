# The job that cron/ runs. This file is here because kustomize reads no file outside its own directory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: trueup-job
    files:
      - job.toml=nightly.toml
